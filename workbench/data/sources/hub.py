"""A Hub dataset's files. `datasets` resolves configs and splits; our own readers stream the files.

Through `datasets`' own readers, nested JSON would gain null keys and a bad row would have no line number.
"""

import functools
import posixpath
from typing import IO, Any
from urllib.parse import unquote

from workbench.data.images.files import is_image_name
from workbench.data.images.finding import in_collection
from workbench.data.readers.files import DataFile
from workbench.data.readers.unpacking import UnpackLimit
from workbench.data.sources.folders import Listing
from workbench.errors import InputError


def list_hub(name: str, subset: str | None) -> Listing:
    about = _about(name)
    sizes = {file.rfilename: file.size or 0 for file in about.siblings or ()}
    splits = _resolve(name, subset, about.sha)
    splits = {split: [url for url in urls if not is_image_name(url)] for split, urls in splits.items()}
    if splits and not any(splits.values()):
        raise InputError(name, "holds images, but no rows about them", "Choose a set with a metadata file.")
    return Listing({split: [_file(name, url, sizes) for url in urls] for split, urls in splits.items() if urls})


def _about(name: str) -> Any:
    from huggingface_hub import HfApi, errors

    try:
        api = HfApi()
        about = api.dataset_info(name, files_metadata=True, timeout=20)
        if about.gated:  # anyone may see its files' names
            api.auth_check(name, repo_type="dataset")
    except errors.GatedRepoError:
        raise InputError(name, "is gated", "Accept its terms on the Hub, and log in with `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        what = "no such file, folder, imported set or Hub dataset"
        raise InputError(name, what, "Check the name. For a private dataset, log in with `hf auth login`.") from None
    except Exception as error:
        what = f"is not a file, folder or imported set, and the Hub can't be asked ({type(error).__name__})"
        raise InputError(name, what, "Check the path, or the network and HF_HUB_OFFLINE.") from error
    return about


@functools.lru_cache(maxsize=16)
def _resolve(name: str, subset: str | None, commit: str) -> dict[str, list[str]]:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else each look at a dataset is reported to a third host
    try:
        config = datasets.load_dataset_builder(name, subset, revision=commit).config
    except Exception as error:  # it has many kinds, and says well which configs there are
        cause = " ".join(str(error).partition("Example of usage")[0].split())
        raise InputError(name, cause, "Check the dataset's page, and name its config with --subset.") from error
    return {str(split): list(urls) for split, urls in (config.data_files or {}).items()}


def _file(name: str, url: str, sizes: dict[str, int]) -> DataFile:
    if not url.startswith("hf://datasets/") or "::" in url:  # its card could name a file on this machine
        raise InputError(name, "keeps its data in an archive or outside the Hub", "Download it, and give the folder.")
    inner = url.partition("@")[2].partition("/")[2]
    path, root = unquote(inner), url.removesuffix(inner)
    beside = in_collection(posixpath.dirname(path), lambda member: _open(root + member))
    limit = UnpackLimit(f"{name}/{path}", sizes.get(path, 0))
    return DataFile(limit.name, limit.packed, url, functools.partial(_open, url), beside, limit)  # `url` has the commit


def _open(url: str) -> IO[Any]:
    from huggingface_hub import HfFileSystem, constants

    return HfFileSystem(endpoint=constants.ENDPOINT).open(url, "rb", block_size=2**21)
