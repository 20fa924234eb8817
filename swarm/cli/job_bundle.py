"""The folder that travels with a job: the run file as overridden, and the local files that it names."""

import glob
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from fsspec.core import url_to_fs
from fsspec.utils import get_protocol

from swarm.data.files import find_files
from swarm.errors import InputError, without_secrets
from swarm.settings import Grpo, TrainSettings

RUN_FILE = "run.yaml"
_DATA = "./files/data"
MAX_BYTES = 90 << 20
_SEND_INSTEAD = f"a job carries up to {MAX_BYTES >> 20} MiB of local files, so put it in a bucket"


def _is_local(url: str) -> bool:
    return get_protocol(url) == "file"


def _is_absolute(path: str) -> bool:
    return os.path.isabs(path) or path.startswith(("~", "file:"))


class _Bundle:
    """Copies local files into the job's folder, up to `MAX_BYTES` in all."""

    def __init__(self, folder: Path, notify: Callable[[str], None]) -> None:
        self._folder = folder
        self._notify = notify
        self._places = 0
        self._bytes = 0

    def _copy(self, key: str, name: str, files: list[Path], root: Path, place: str = "") -> str | None:
        """Copy files from under `root`, and return the folder that they went to.

        Return None for an absolute path that is too large, as it may well be mounted on the cluster too.
        """
        size = sum(file.stat().st_size for file in files)
        if self._bytes + size > MAX_BYTES:
            if not _is_absolute(name):
                raise InputError(f"{key}: {name} has {size >> 20} MiB; {_SEND_INSTEAD}")
            self._notify(f"{key}: {name} is too large to travel with the job, and must be on the cluster already")
            return None
        self._bytes += size
        self._places += 1
        place = place or f"./files/{self._places}"
        for file in files:
            target = self._folder / place / file.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        return place

    def data(self, patterns: dict[str, list[str]]) -> dict[str, list[str]]:
        """Copy the local data files of each setting's patterns, and return the patterns for the job.

        The copies lie to each other as the files do, so that the job finds the same splits and held-out files.
        """
        matches = {
            (key, pattern): [Path(file.path) for file in find_files([pattern], key, self._notify)]
            for key, own in patterns.items()
            for pattern in own
            if _is_local(pattern) and (not _is_absolute(pattern) or _exists(pattern))
        }
        folders = {pattern: Path(url_to_fs(pattern)[1]) for _, pattern in matches}
        parents = [path.parent for files in matches.values() for path in files]
        root = Path(os.path.commonpath([*parents, *filter(Path.is_dir, folders.values())] or [Path()]))
        copied: set[Path] = set()
        shipped: dict[str, list[str]] = {key: [] for key in patterns}
        for key, own in patterns.items():
            for pattern in own:
                files = matches.get((key, pattern), [])
                # A folder stays one, with its card. Otherwise each file is named, as a listing leaves out READMEs.
                is_folder = bool(files) and all(folders[pattern] in file.parents for file in files)
                new = {*files, *(folders[pattern].glob("README.md") if is_folder else ())} - copied
                if files and self._copy(key, pattern, list(new), root, _DATA):
                    copied |= new
                    named = [folders[pattern]] if is_folder else files
                    shipped[key] += [
                        f"{_DATA}/{path.relative_to(root).as_posix()}".removesuffix("/.") for path in named
                    ]
                else:
                    shipped[key].append(pattern)
        return shipped

    def source(self, key: str, name: str) -> str:
        """Copy a local file or model folder, and return its name for the job. The cluster fetches anything else."""
        path = Path(os.path.expanduser(name)).absolute()
        if path.is_file():
            place = self._copy(key, name, [path], path.parent)
            return f"{place}/{path.name}" if place else name
        if path.is_dir():
            files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
            files += path.glob("additional_chat_templates/*.jinja")
            return self._copy(key, name, files, path) or name
        if name.startswith("."):
            raise InputError(f"{key}: there is no {name}")
        return name


def _exists(pattern: str) -> bool:
    path = os.path.expanduser(pattern.removeprefix("file://"))
    return os.path.exists(path) or bool(glob.glob(path, recursive=True))


def pack(settings: TrainSettings, folder: Path, notify: Callable[[str], None]) -> None:
    """Fill a job's folder with the local files that the settings name, and a run file that points to them."""
    settings = settings.model_copy(deep=True)
    bundle = _Bundle(folder, notify)
    sections = {f"data.mix.{index}": source for index, source in enumerate(settings.data.mix or ())}
    sections_with_paths: dict[str, Any] = {"data": settings.data, **sections, "eval": settings.eval}
    sections_with_paths = {key: section for key, section in sections_with_paths.items() if section and section.path}
    urls = [settings.model, settings.output, *(url for each in sections_with_paths.values() for url in each.path)]
    for url in urls:
        if without_secrets(url) != url:
            notify(f"the password or signature in {without_secrets(url)} is copied to the nodes' disks with the job")
    shipped = bundle.data({f"{key}.path": section.path for key, section in sections_with_paths.items()})
    for key, section in sections_with_paths.items():
        section.path = shipped[f"{key}.path"]
    if settings.data.chat_template:
        settings.data.chat_template = bundle.source("data.chat_template", settings.data.chat_template)
    settings.model = bundle.source("model", settings.model)
    values = settings.model_dump(mode="json", exclude_unset=True)
    if isinstance(settings.objective, Grpo):
        values["objective"]["rewards"] = _shipped_rewards(bundle, settings.objective.rewards)
    if served := settings.objective.served_model:  # A dump hides the invite.
        key, invite = served
        values["objective"][key.removeprefix("objective.")] = bundle.source(key, invite)
    (folder / RUN_FILE).write_text(yaml.safe_dump(values), "utf-8")


def _shipped_rewards(bundle: _Bundle, rewards: Sequence[str]) -> list[str]:
    """Copy the files that have reward functions. Modules must be installed on the cluster's head."""
    paths = [reward.rpartition(":") for reward in rewards]
    files = dict.fromkeys(source for source, _, _ in paths if source.endswith(".py"))
    places = {file: bundle.source(f"objective.rewards.{number}", file) for number, file in enumerate(files)}
    return [places.get(source, source) + colon + name for source, colon, name in paths]
