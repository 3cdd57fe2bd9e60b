# Start the one service that suits this machine: docker compose up -d jetpack6
name: gossipfl

x-node: &node
  network_mode: host # multicast does not cross Docker's bridge
  restart: unless-stopped
  init: true
  stop_grace_period: 30s
  shm_size: 1gb # for data loaders
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file: [gossipfl.env]
  secrets: [key]
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - import http.client as h; c = h.HTTPConnection("127.0.0.1", 7480); c.request("GET", "/healthz"); exit(c.getresponse().status != 200)
    interval: 30s
    timeout: 10s
    start_period: 30m # a small board may take long over its data

x-environment: &environment
  GOSSIPFL_KEY_FILE: /run/secrets/key
  GOSSIPFL_STAY: "true" # also where gossipfl.env turns watching off: a node that ends is only started again
  GOSSIPFL_DASHBOARD: "true"
  GOSSIPFL_DASHBOARD_PORT: "7480"

x-data: &data
  type: bind
  source: ${DATA:-/srv/gossipfl}
  target: /data
  read_only: true

x-jetson: &jetson
  <<: *node
  runtime: nvidia
  group_add: ["${RENDER_GID:-104}"] # JetPack 6 needs it for CUDA; see `getent group render`
  environment:
    <<: *environment
    GOSSIPFL_DEVICE: cuda # an error, not the CPU, if the GPU is out of reach
    NVIDIA_VISIBLE_DEVICES: all
    NVIDIA_DRIVER_CAPABILITIES: all
  volumes:
    - *data
    - state:/state
    - /tmp
    - /etc/nv_tegra_release:/etc/nv_tegra_release:ro
    - /etc/nvpmodel.conf:/etc/nvpmodel.conf:ro
    - /var/lib/nvpmodel:/var/lib/nvpmodel:ro

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile

services:
  jetpack4:
    <<: *jetson
    profiles: [jetpack4]
    image: gossipfl:jetpack4
    build:
      <<: *build
      args:
        BASE: ultralytics/ultralytics:latest-jetson-jetpack4 # NVIDIA's own has Python 3.6
  jetpack5:
    <<: *jetson
    profiles: [jetpack5]
    image: gossipfl:jetpack5
    build:
      <<: *build
      args:
        BASE: nvcr.io/nvidia/l4t-pytorch:r35.2.1-pth2.0-py3
  jetpack6:
    <<: *jetson
    profiles: [jetpack6]
    image: gossipfl:jetpack6
    build:
      <<: *build
      args:
        BASE: dustynv/l4t-pytorch:r36.4.0
  cpu:
    <<: *node
    profiles: [cpu]
    image: gossipfl:cpu
    build:
      <<: *build
      args:
        TORCH_INDEX: https://download.pytorch.org/whl/cpu
    environment: *environment
    volumes:
      - *data
      - state:/state
      - /tmp

volumes:
  state:

secrets:
  key:
    file: key # this machine's own: gossipfl invite NAME > key
