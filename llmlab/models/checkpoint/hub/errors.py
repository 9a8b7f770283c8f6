"""Says what went wrong between llmlab and the Hugging Face hub, and what to do about it."""

import errno
import ssl

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)


def explain(error: BaseException, repository: str, revision: str) -> str:
    from huggingface_hub import constants, errors, get_token

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    access = (
        "check that your token's account has access (`hf auth whoami`)"
        if get_token()
        else "run `hf auth login` or set HF_TOKEN"
    )
    match error:
        case errors.OfflineModeIsEnabled():
            return (
                f"Offline mode is on, so {repository} at {revision!r} cannot be downloaded. Unset "
                "HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or give a folder."
            )
        case errors.GatedRepoError():
            return (
                f"{repository} is gated. Accept its terms at {constants.ENDPOINT}/{repository}, "
                f"and {access}."
            )
        case errors.RevisionNotFoundError():
            return f"{repository} has no revision {revision!r}. Check the name."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{repository} is neither a local path nor a model on the hub. Check the spelling; "
                f"for a private model, {access}."
            )
        case errors.HfHubHTTPError():
            status = error.response.status_code
            if status == 401:
                return (
                    f"The hub rejected your token for {repository}. Run `hf auth login`, or fix "
                    "HF_TOKEN."
                )
            said = f" ({error.server_message!s:.200})" if error.server_message else ""
            answer = f"answered {status}{said} for {repository} at {revision!r}"
            if status in (408, 429) or status >= 500:
                return f"The hub is busy or down: it {answer}. Try again later."
            return f"The hub {answer}. Check the spelling of both, and {access}."
        case OSError() if error.errno in _CANNOT_WRITE and not isinstance(error, ssl.SSLError):
            return (
                f"{repository} cannot be saved in {constants.HF_HUB_CACHE}: {error.strerror}. Make "
                "room there, or set HF_HOME to another folder."
            )
    return (
        f"The hub at {constants.ENDPOINT} cannot be reached for {repository} "
        f"({type(error).__name__}: {error!s:.200}). Check the connection, or give a folder."
    )
