"""Files from the Hugging Face hub. The hub is contacted only for files that are not in its local cache."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
import tenacity
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled

from objdisc.errors import InputError, format_cause

MAX_TIMEOUT_SECONDS = 3600  # httpcore2 overflows on a connect timeout of more than 24 days
MAX_ATTEMPTS = 4
# The client retries some failures itself, for about 20 seconds. Those are not retried again.
MAX_RETRY_SECONDS = 15


class ModelNotFoundError(InputError):
    """The hub does not serve a model: its name is wrong, it is private, or offline mode is on."""


def fetch_model_file(repo_id: str, file_name: str) -> Path:
    """Return the local path of one file of a model.

    Raises:
        InputError: if the download fails. It is a `ModelNotFoundError` if a retry cannot help.
    """
    with suppress(HFValidationError):  # the download reports it
        cached_path = huggingface_hub.try_to_load_from_cache(repo_id, file_name)
        if isinstance(cached_path, str):
            return Path(cached_path)
    return _download(repo_id, lambda: huggingface_hub.hf_hub_download(repo_id, file_name))


def fetch_model_directory(repo_id: str) -> Path:
    """Return the local directory of a model's configuration, tokenizer and safetensors weights.

    Raises:
        InputError: if the download fails. It is a `ModelNotFoundError` if a retry cannot help.
    """
    patterns = ["*.json", "*.txt", "*.safetensors"]
    with suppress(OSError, HFValidationError):  # not cached
        directory = Path(huggingface_hub.snapshot_download(repo_id, allow_patterns=patterns, local_files_only=True))
        if any(directory.glob("*.safetensors")):
            return directory
    return _download(repo_id, lambda: huggingface_hub.snapshot_download(repo_id, allow_patterns=patterns))


def _download(repo_id: str, download_function: Callable[[], str]) -> Path:
    retry = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and not _is_not_found(error)),
        wait=tenacity.wait_exponential(),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS) | tenacity.stop_after_delay(MAX_RETRY_SECONDS),
        reraise=True,
    )
    try:
        with _configure_client():
            return Path(retry(download_function))
    except Exception as error:  # the errors of the client, httpx2 and hf_xet have no other base class in common
        cause = _unwrap_error(error)
        description = format_cause(cause) or type(cause).__name__
        if _is_not_found(error):
            raise ModelNotFoundError(description) from error
        raise InputError(
            f"cannot download {repo_id} from the Hugging Face hub; check the connection and try again: {description}"
        ) from error


def _unwrap_error(error: BaseException) -> BaseException:
    """The client reports most failed requests as a cache miss."""
    return (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error


def _is_not_found(error: BaseException) -> bool:
    cause = _unwrap_error(error)
    if isinstance(cause, HfHubHTTPError):
        return cause.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
    return isinstance(cause, HFValidationError | OfflineModeIsEnabled)


@contextmanager
def _configure_client() -> Iterator[None]:
    """Cap `HF_HUB_ETAG_TIMEOUT` and `HF_HUB_DOWNLOAD_TIMEOUT`, and suppress the client's warning about each retry."""
    from huggingface_hub import constants

    original_timeouts = constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT
    client_logger = huggingface_hub.logging.get_logger()
    original_level = client_logger.level
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
    if original_level == logging.WARNING:  # the default of HF_HUB_VERBOSITY
        client_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT = original_timeouts
        client_logger.setLevel(original_level)
