"""What systemd, Docker, Compose and the kubelet would start for the files in deploy/."""

import json
import os
import re
import shlex
import shutil
from dataclasses import replace

import yaml

from tests.deploy.machine import DEPLOY, NO_DOWNLOADS, ROOT, Launch, run, scratch, tool


def assignments(text):
    return [line.split("=", 1) for line in text.splitlines() if re.match(r"\w+=", line)]


def copy_context(target):
    """As .dockerignore has it: nothing but what it names."""
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, target / name)


def build_image(machine):
    """Runs the Dockerfile with the tests' own Python as its base. Returns the launch, and the entry point."""
    image, arguments, entry_point = Launch([]), {}, []
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        word, _, rest = line.partition(" ")
        if word in ("ARG", "ENV"):
            pairs = (pair.split("=", 1) for pair in shlex.split(rest))
            (arguments if word == "ARG" else image.variables).update(pairs)
        elif word == "COPY":
            source, target = rest.split()
            assert source == "."
            copy_context(machine / target)
        elif word == "RUN":
            variables = {**NO_DOWNLOADS, **arguments, **image.variables}
            machine.run(replace(image, argv=["sh", "-c", rest], variables=variables))
        elif word in ("WORKDIR", "USER"):
            setattr(image, "folder" if word == "WORKDIR" else "user", rest)
        elif word in ("ENTRYPOINT", "CMD"):
            (entry_point if word == "ENTRYPOINT" else image.argv).extend(json.loads(rest))
        else:
            assert word in ("", "#", "FROM"), line
    return image, entry_point


def unit_launch(machine, folder):
    pairs = assignments((machine / "/etc/systemd/system/gossipfl.service").read_text())
    unit = dict(pairs)
    variables = dict(value.split("=", 1) for name, value in pairs if name == "Environment")
    variables.update(assignments((machine / unit["EnvironmentFile"]).read_text()))
    user, group, *others = machine.run(Launch(["sh", "-c", 'id -u "$0"; id -G "$0"', unit["User"]])).split()
    assert (unit["ProtectSystem"], unit["PrivateTmp"]) == ("strict", "yes")
    mounts = {place: (scratch(folder / place[1:]), True) for place in ("/tmp", "/var/tmp")}
    for place in (f"/var/lib/{unit['StateDirectory']}", f"/run/{unit['RuntimeDirectory']}"):
        (machine / place).mkdir(exist_ok=True)
        os.chown(machine / place, int(user), int(group))
        mounts[place] = (machine / place, True)
    argv = re.sub(r"\$(\w+)", lambda name: variables[name[1]], unit["ExecStart"]).split()
    capabilities = unit["CapabilityBoundingSet"].split()
    return Launch(
        argv, variables, f"{user}:{group}", others, unit["WorkingDirectory"], capabilities, True, mounts
    )


def compose_project(file):
    command = [tool("docker-compose"), "--file", file, "--profile", "*", "config", "--format", "json"]
    return json.loads(run("unshare", "--net", *command, env={"HOME": str(file.parent)}))


def compose_launch(project, name, machine, image, entry_point, host):
    """`host` is the folder that stands for the host's root."""
    service, mounts = project["services"][name], {}
    assert (service["network_mode"], service["cap_drop"]) == ("host", ["ALL"])
    for volume in service["volumes"]:
        place = volume["target"]
        if volume["type"] == "bind":
            source = host / volume["source"][1:]
        else:  # a new volume starts as a copy of what the image has there
            source, original = host / "volumes" / name / place[1:], (machine / place).stat()
            source.mkdir(parents=True)
            os.chown(source, original.st_uid, original.st_gid)
            source.chmod(original.st_mode)
        mounts[place] = (source, not volume.get("read_only"))
    for secret in service["secrets"]:
        mounts[secret["target"]] = (project["secrets"][secret["source"]]["file"], False)
    return replace(
        image,
        argv=[*entry_point, *(service.get("command") or image.argv)],
        variables={**image.variables, **service["environment"]},
        groups=service.get("group_add", ()),
        capabilities=(),
        read_only=service["read_only"],
        mounts=mounts,
    )


def manifests():
    return {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}


def pod_launches(objects, image, entry_point, host, secrets):
    """Those of the init containers, and then the node's."""
    pod = objects["DaemonSet"]["spec"]["template"]["spec"]
    settings = {objects["ConfigMap"]["metadata"]["name"]: objects["ConfigMap"]["data"]}
    volumes = {each["name"]: _pod_volume(each, pod, host, secrets) for each in pod["volumes"]}
    for container in (*pod["initContainers"], *pod["containers"]):
        context, variables = {**pod["securityContext"], **container["securityContext"]}, dict(image.variables)
        for source in container.get("envFrom", ()):
            variables.update(settings[source["configMapRef"]["name"]])
        for each in container.get("env", ()):
            fields = {"spec.nodeName": host.name}
            variables[each["name"]] = each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        assert context["capabilities"]["drop"] == ["ALL"] and not context.get("privileged")
        mounts = {
            each["mountPath"]: (volumes[each["name"]], not each.get("readOnly"))
            for each in container["volumeMounts"]
        }
        yield Launch(
            container.get("command") or [*entry_point, *container["args"]],
            variables,
            f"{context['runAsUser']}:{context['runAsGroup']}",
            (context["fsGroup"], *context["supplementalGroups"]),
            image.folder,
            context["capabilities"].get("add", ()),
            context["readOnlyRootFilesystem"],
            {**mounts, "/etc/hosts": (host / "etc/hosts", False)},
        )


def _pod_volume(volume, pod, host, secrets):
    if "hostPath" in volume:
        path = host / volume["hostPath"]["path"][1:]
        if volume["hostPath"]["type"] == "DirectoryOrCreate":
            path.mkdir(parents=True, exist_ok=True)
        assert path.is_file() if volume["hostPath"]["type"] == "File" else path.is_dir()
        return path
    folder = scratch(host / "volumes" / volume["name"])
    for name, text in secrets.get(volume["secret"]["secretName"], {}).items() if "secret" in volume else ():
        (folder / name).write_text(text)
        (folder / name).chmod(volume["secret"]["defaultMode"])
        os.chown(folder / name, 0, pod["securityContext"]["fsGroup"])
    return folder
