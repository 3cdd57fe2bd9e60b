# One node on each machine labelled gossipfl=true. Each has its device key in /etc/gossipfl/key, as root's.
# A machine with none takes the shared key in the Secret gossipfl-key.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gossipfl
data: # any flag can go here: --wait-for is GOSSIPFL_WAIT_FOR
  GOSSIPFL_NAME: default
  GOSSIPFL_WATCH: "true"
  GOSSIPFL_EPOCHS: "10"
  GOSSIPFL_WAIT_FOR: "1"
  GOSSIPFL_DEVICE: cuda # an error, not the CPU, if the GPU is out of reach
---
# Its name stands for the address of every pod, so they meet where multicast does not pass.
apiVersion: v1
kind: Service
metadata:
  name: gossipfl
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a node that waits for the others must be found by them
  selector:
    app.kubernetes.io/name: gossipfl
  ports:
    - name: gossip
      port: 7470
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gossipfl
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gossipfl
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 100% # one at a time, the first pod of a new fleet would wait for the rest for ever
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gossipfl
    spec:
      nodeSelector:
        gossipfl: "true"
      runtimeClassName: nvidia
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 1000
        runAsGroup: 44 # video
        fsGroup: 44
        supplementalGroups: [104] # JetPack 6 needs it for CUDA; see `getent group render`
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: prepare # the kubelet makes the state folder as root, and only root can read a device key
          image: gossipfl:jetpack6
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -ec
            - |
              chown 1000:44 /state
              if [ -e /device/key ]; then key=/device/key; else key=/shared/key; fi
              install -m 440 -g 44 $key /secret/key
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: device-key, mountPath: /device, readOnly: true}
            - {name: shared-key, mountPath: /shared, readOnly: true}
            - {name: key, mountPath: /secret}
      containers:
        - name: node
          image: gossipfl:jetpack6
          imagePullPolicy: IfNotPresent
          args: [run]
          envFrom:
            - configMapRef: {name: gossipfl}
          env:
            - name: GOSSIPFL_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: GOSSIPFL_KEY_FILE, value: /secret/key}
            - {name: GOSSIPFL_PEER, value: "gossipfl:7470"}
            - {name: GOSSIPFL_PORT, value: "7470"}
            - {name: GOSSIPFL_STAY, value: "true"} # even without watching: a DaemonSet restarts a pod that ends
            - {name: GOSSIPFL_DASHBOARD, value: "true"}
            - {name: GOSSIPFL_DASHBOARD_PORT, value: "7480"}
            - {name: GOSSIPFL_LOG_FORMAT, value: json}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: all}
          ports:
            - {name: gossip, containerPort: 7470}
          # The kubelet shares the pod's network, so the dashboard can stay on loopback.
          startupProbe: # a small board may take long over its data
            httpGet: {host: 127.0.0.1, port: 7480, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 180
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 7480, path: /healthz}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 7480, path: /readyz}
            periodSeconds: 10
            timeoutSeconds: 10
          resources: # no limit: a Jetson's GPU draws on the same memory
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /secret, readOnly: true}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: jetson-release, mountPath: /etc/nv_tegra_release, readOnly: true}
            - {name: jetson-modes, mountPath: /etc/nvpmodel.conf, readOnly: true}
            - {name: jetson-mode, mountPath: /var/lib/nvpmodel, readOnly: true}
      volumes:
        - name: key
          emptyDir: {medium: Memory}
        - name: device-key
          hostPath: {path: /etc/gossipfl, type: DirectoryOrCreate}
        - name: shared-key
          secret: {secretName: gossipfl-key, defaultMode: 288, optional: true} # 0440
        - name: data
          hostPath: {path: /srv/gossipfl, type: Directory}
        - name: state
          hostPath: {path: /var/lib/gossipfl-pod, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory}
        - name: jetson-release
          hostPath: {path: /etc/nv_tegra_release, type: File}
        - name: jetson-modes
          hostPath: {path: /etc/nvpmodel.conf, type: File}
        - name: jetson-mode
          hostPath: {path: /var/lib/nvpmodel, type: Directory}
