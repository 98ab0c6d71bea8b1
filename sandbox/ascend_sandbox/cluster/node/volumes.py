"""Turns each of a pod's volumes into a path on the node."""

import contextlib
from pathlib import Path

from ascend_runtime.kube import Object, path_of
from ascend_sandbox.cluster.node.machine import CannotHonourError, Machine, NotYetError
from ascend_sandbox.cluster.node.references import References
from ascend_sandbox.isolation import linux

_NOT_MOUNTED = "ContainerCreating"


class Volumes:
    def __init__(self, folder: Path, machine: Machine, references: References) -> None:
        self._folder, self._machine, self._references = folder, machine, references
        self._paths: dict[str, Path] = {}
        self._mounted = contextlib.ExitStack()

    async def mounts(self, container: Object) -> list[tuple[str, str, bool]]:
        declared = {v["name"]: v for v in self._references.pod["spec"].get("volumes", ())}
        mounts = []
        for mount in container.get("volumeMounts", ()):
            volume = declared[mount["name"]]
            if volume["name"] not in self._paths:
                self._paths[volume["name"]] = await self._prepare(volume)
            source = self._paths[volume["name"]] / mount.get("subPath", "")
            if not source.exists():
                source.mkdir(parents=True)
            claim = volume.get("persistentVolumeClaim")
            writable = "emptyDir" in volume or "hostPath" in volume
            writable = writable or (claim is not None and not claim.get("readOnly"))
            mounts.append((str(source), mount["mountPath"], mount.get("readOnly") or not writable))
        return mounts

    def release(self) -> None:
        self._mounted.close()

    async def _prepare(self, volume: Object) -> Path:
        if "hostPath" in volume:
            return self._host_path(volume["hostPath"])
        if "persistentVolumeClaim" in volume:
            return await self._claimed(volume["persistentVolumeClaim"]["claimName"])
        folder: Path = self._folder / volume["name"]
        folder.mkdir(parents=True, exist_ok=True)
        if "emptyDir" in volume:
            if volume["emptyDir"].get("medium") == "Memory":
                linux.mount_new("tmpfs", folder)
                self._mounted.callback(linux.unmount, folder)
            return folder
        for source in volume["projected"]["sources"] if "projected" in volume else [volume]:
            for name, content in (await self._files(source)).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        return folder

    def _host_path(self, source: Object) -> Path:
        own: Path = self._machine.own_files / source["path"].lstrip("/")
        path = own if own.is_file() else Path(source["path"])
        kind = source.get("type", "")
        if not path.exists() and (kind == "" or kind.endswith("OrCreate")):
            # What a pod has the node create stays within the sandbox.
            own.parent.mkdir(parents=True, exist_ok=True)
            own.touch() if kind == "FileOrCreate" else own.mkdir(exist_ok=True)
            return own
        if not path.exists() or (kind and kind.startswith("Directory") != path.is_dir()):
            problem = f"hostPath type check failed: {source['path']} is not a {kind.lower()}"
            raise NotYetError(_NOT_MOUNTED, problem)
        return path

    async def _claimed(self, name: str) -> Path:
        kube, namespace = self._machine.kube, self._references.namespace
        claim = await kube.call("GET", path_of("v1", "PersistentVolumeClaim", namespace, name))
        bound = await kube.call("GET", f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}")
        source = bound["spec"].get("hostPath") or bound["spec"].get("local")
        if source is None:
            raise CannotHonourError(f"Claim {name} must bind a hostPath or local volume.")
        return self._host_path({"type": "Directory", **source})

    async def _files(self, source: Object) -> dict[str, bytes]:
        references = self._references
        if "downwardAPI" in source:
            items = source["downwardAPI"]["items"]
            return {item["path"]: references.field(item).encode() for item in items}
        if "serviceAccountToken" in source:
            request = source["serviceAccountToken"]
            return {request["path"]: await self._token(request)}
        named = source.get("secret") or source.get("configMap")
        if named is None:
            raise CannotHonourError(f"Sandbox nodes cannot project {min(source)}.")
        entries = await references.entries(
            "Secret" if "secret" in source else "ConfigMap",
            named.get("secretName") or named["name"],
            named.get("optional", False),
        )
        if "items" not in named:
            return entries
        return {i["path"]: entries[i["key"]] for i in named["items"] if i["key"] in entries}

    async def _token(self, request: Object) -> bytes:
        pod, namespace = self._references.pod, self._references.namespace
        bound_to = {"apiVersion": "v1", "kind": "Pod"}
        bound_to |= {key: pod["metadata"][key] for key in ("name", "uid")}
        spec = {"boundObjectRef": bound_to, "expirationSeconds": request["expirationSeconds"]}
        if "audience" in request:
            spec["audiences"] = [request["audience"]]
        account = path_of("v1", "ServiceAccount", namespace, pod["spec"]["serviceAccountName"])
        issued = await self._machine.kube.call("POST", f"{account}/token", {"spec": spec})
        return str(issued["status"]["token"]).encode()
