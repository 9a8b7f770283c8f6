"""The Python that loads a model under given settings, and repeats a run."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict

from llmlab.inspect.records.record import Origin
from llmlab.kernels import registry
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.architecture.sites import Site
from llmlab.models.generation.sampling import Sampling
from llmlab.models.program.settings import Settings
from llmlab.nodes.cluster import CONNECTING
from llmlab.placement.memory import memory_name
from llmlab.placement.placement import Placement, device_runs, nodes_of, simulated_of
from llmlab.placement.units import Unit, selector_for


def script(
    origin: Origin,
    settings: Settings,
    sites: Iterable[Site],
    changed_at: Iterable[int] = (),
    *,
    compare: bool = False,
) -> str:
    """`changed_at` are the steps at which the run left `settings`. `compare` adds that call."""
    prompt = origin.prompt
    ids = not isinstance(prompt, str) and isinstance(prompt[0], list)
    ids = ids and isinstance(prompt[0][0], int)  # not a batch of conversations
    ids = ids and len(set(map(len, prompt))) == 1  # rows of several lengths stay lists
    lines = [*(["import torch", ""] if ids else []), "import llmlab", ""]
    lines += _loading(origin.checkpoint, settings, sites)
    if edited := origin.checkpoint.get("edited"):
        lines.append(f"# These weights had been set through model.weights: {edited!r}")
    if steps := list(changed_at):
        lines.append(f"# The settings changed at the steps {steps}. These are the first ones.")
    if origin.options and origin.options.get("hooked"):
        lines.append("# A hook was attached. Attach it again.")
    if origin.options is None:
        lines.append("# This trace does not record its length or sampling. Add them.")
    elif planned := origin.options.get("planned"):
        done = origin.options["max_new_tokens"]
        lines.append(f"# The run ended after {done:,} of {planned:,} tokens, and so does this one.")
    defaults = {"max_new_tokens": 0, **asdict(Sampling())}
    options = "".join(
        f", {name}={origin.options[name]!r}"
        for name, default in defaults.items()
        if origin.options and origin.options.get(name, default) != default
    )
    lines += [
        "",
        f"prompt = torch.tensor({prompt!r})" if ids else f"prompt = {literal(prompt)}",
        f"run = llmlab.trace(model, prompt{options})",
        "print(run)",
    ]
    if compare:
        lines.append(f"print(llmlab.compare(model, prompt{options}))")
    return "\n".join(lines) + "\n"


def literal(value: object) -> str:
    """`repr`, with the double quotes that formatters prefer."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    spelt = repr(value)
    return f'"{spelt[1:-1]}"' if isinstance(value, str) and '"' not in value else spelt


def placement_code(placement: Placement) -> tuple[list[str], str]:
    """The lines that make its devices available, and the argument for `place`."""
    variables = {device: f"device{index}" for index, device in enumerate(simulated_of(placement))}
    lines = [
        f"{variable} = llmlab.SimulatedDevice({literal(device.name)}, {device.memory:_}"
        + (f", lacks={list(device.lacks)!r})" if device.lacks else ")")
        for device, variable in variables.items()
    ]
    lines += [CONNECTING] * bool(nodes_of(placement))
    parts = {}
    for units, device in device_runs(placement):
        variable = next((v for d, v in variables.items() if d is device.compute), None)
        home = literal(memory_name(device.home))
        pair = f"({home}, {variable})" if device.streamed else variable
        parts[units] = str(pair) if variable else literal(device.name)
    mapping = "{" + ", ".join(f'"{units}": {device}' for units, device in parts.items()) + "}"
    return lines, parts["*"] if list(parts) == ["*"] else mapping


def _loading(
    checkpoint: Mapping[str, str | None], settings: Settings, sites: Iterable[Site]
) -> list[str]:
    running = {(site.op, site.unit) for site in sites if not site.hidden}
    running |= {("copy", unit) for unit in settings.dtypes if unit != "embed"}
    choices = {
        op: {unit: name for unit, name in settings.kernels[op].items() if (op, unit) in running}
        for op in KERNEL_OPS
    }
    votes = Counter(name for by_unit in choices.values() for name in by_unit.values())
    base = "eager" if votes["eager"] > votes[registry.AUTO] else registry.AUTO
    (dtype, _), *others = Counter(settings.dtypes.values()).most_common()

    lines = [
        f"# Register your kernel {name!r} first."
        for name in votes
        if name != registry.AUTO and not registry.is_ours(name)
    ]
    devices, placement = placement_code(settings.placement)
    lines += devices
    if family := checkpoint.get("tiny"):
        call = f"llmlab.tiny({literal(family)}, seed={int(checkpoint['seed'] or 0)}"
    else:
        call = f"llmlab.load({literal(checkpoint['name'])}"
        call += f", revision={literal(r)}" if (r := checkpoint.get("revision")) else ""
    call += f', dtype="{dtype}"' + (', kernels="eager"' if base == "eager" else "")
    # From disk, no weight is read before it has its dtype and format, so no device overfills.
    late = bool(others) or any(settings.formats.values())
    lines.append(f"""model = {call}, placement={'"disk"' if late else placement})""")
    for name, units in _grouped(settings.dtypes, dtype).items():
        lines.append(f'model.cast("{name}", blocks="{units}")')
    lines += _formats(settings)
    lines += [f"model.place({placement})"] if late else []
    for op, by_unit in choices.items():
        for name, units in _grouped(by_unit, base).items():
            blocks = "" if len(set(by_unit.values())) == 1 else f', blocks="{units}"'
            lines.append(f'model.use_kernels({literal(name)}, op="{op}"{blocks})')
    return lines


def _formats(settings: Settings) -> list[str]:
    """Through `Settings`, since `quantize` refuses a rule in units where it packs nothing."""
    steps: dict[tuple[int, str, str | None], list[Unit]] = {}
    for unit, rules in settings.formats.items():
        for order, (glob, format) in enumerate(rules):
            steps.setdefault((order, glob, format), []).append(unit)
    calls = [
        f'with_format({literal(format)}, "{selector_for(units)}"'
        + (")" if glob == "*" else f", tensors={literal(glob)})")
        for (_, glob, format), units in sorted(steps.items(), key=lambda step: step[0][0])
    ]
    caches = _grouped({unit: name or "" for unit, name in settings.caches.items()}, "")
    calls += [f'with_cache("{name}", "{units}")' for name, units in caches.items()]
    lines = [f"settings = settings.{call}" for call in calls]
    return ["settings = model.settings", *lines, "model.apply(settings)"] if calls else []


def _grouped(values: Mapping[Unit, str], usual: str) -> dict[str, str]:
    """A selector for each value other than the usual one."""
    return {
        value: selector_for(unit for unit, each in values.items() if each == value)
        for value in dict.fromkeys(values.values())
        if value != usual
    }
