"""What an all-clear does not cover."""

from llmlab.models.model import Model, engine_of, internals_of


def edited_weights_note(model: Model) -> str:
    """A sentence for verdicts against the default reference. Empty if no weight has been set."""
    if not (overlay := engine_of(model).store.overlay):
        return ""
    first, *others = overlay
    edited = f"{first} and {len(others):,} more were" if others else f"{first} was"
    # A GGUF file, or one of several files of weights, is not what its folder would load.
    file = internals_of(model).weights_file
    checkpoint = "model.path" if file is None else repr(str(file))
    return (
        f"{edited} set through model.weights, and the reference has the edits too, so their effect "
        "is not measured. To compare with the checkpoint, use "
        f"llmlab.compare(model, prompt, reference={checkpoint})."
    )
