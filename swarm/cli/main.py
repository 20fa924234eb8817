"""The `swarm` command. Each subcommand imports what it needs, so that help and mistakes answer at once."""

import functools
import gc
import io
import json
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from swarm import logs as error_log
from swarm.cli.command_groups import adapter_app, key_app
from swarm.cli.options import (
    Adapters,
    Address,
    Advertise,
    ClusterFile,
    CorsOrigins,
    Draft,
    GenerationConfig,
    Head,
    HttpPort,
    HttpsPort,
    Invite,
    Job,
    Json,
    Listen,
    MaxBlocks,
    MaxRequests,
    Memory,
    Offload,
    Operator,
    Overrides,
    RunFile,
    Speculate,
    StateFolder,
    Threads,
    Verbose,
)
from swarm.cli.supervisor import CRASHED, supervise_if_job
from swarm.errors import InputError, SwarmError, describe
from swarm.runs.listen_options import ListenOptions

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(key_app, name="key")
app.add_typer(adapter_app, name="adapter")


class InviteRole(StrEnum):
    worker = "worker"
    client = "client"
    operator = "operator"


class Precision(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        from swarm.wire.auth.interceptor import PROTOCOL

        print(f"swarm {version('swarm')} (protocol {PROTOCOL})")
        raise typer.Exit


def _log_as(name: str, verbose: bool) -> None:
    error_log.name_process(name)
    if verbose:
        error_log.show_on_terminal()


@app.callback()
def swarm(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the release and protocol.")
    ] = False,
) -> None:
    """Train and serve language models on cheap, mixed, unreliable GPUs."""


@app.command()
def train(
    run_file: RunFile,
    overrides: Overrides = None,
    as_json: Json = False,
    listen: Listen = None,
    advertise: Advertise = None,
    state: StateFolder = None,
    http_port: HttpPort = None,
    https_port: HttpsPort = None,
    verbose: Verbose = False,
) -> None:
    """Train, or resume if the run's output has a checkpoint."""
    supervise_if_job()
    _log_as("coordinator", verbose)
    from swarm.cli.train import train

    raise typer.Exit(
        train(run_file, overrides or [], as_json, ListenOptions(listen, advertise, state, (http_port, https_port)))
    )


@app.command()
def data(
    run_file: RunFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=0, help="How many of the first batches' rows to show.")] = 3,
    counts_all: Annotated[bool, typer.Option("--all", help="Count all of a large corpus, not a sample.")] = False,
    as_json: Json = False,
) -> None:
    """Show what the model will see and learn, with totals and warnings. It starts no worker."""
    from swarm.cli.data import show_data

    show_data(run_file, overrides or [], rows, counts_all, as_json)


@app.command()
def submit(
    run_file: RunFile,
    overrides: Overrides = None,
    address: Address = None,
    cluster: ClusterFile = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the job's id and return.")] = False,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A variable to send along, unlogged.")] = None,
    as_json: Json = False,
    listen: Listen = None,
    advertise: Advertise = None,
    http_port: HttpPort = None,
    https_port: HttpsPort = None,
    verbose: Verbose = False,
) -> None:
    """Send a run to a Ray cluster as a job, and follow it."""
    from swarm.cli.jobs import JobTarget, submit

    given = {"listen": listen, "advertise": advertise, "http-port": http_port, "https-port": https_port}
    options = [f"--{name}={value}" for name, value in given.items() if value is not None]
    if as_json:
        options.append("--json")
    if verbose:
        options.append("--verbose")
    raise typer.Exit(submit(run_file, overrides or [], JobTarget(address, cluster), detach, env or [], options))


@app.command()
def logs(
    job: Job = None,
    address: Address = None,
    cluster: ClusterFile = None,
    follow: Annotated[bool, typer.Option(help="Keep printing until the job ends.")] = True,
) -> None:
    """Show a job's output from its start."""
    from swarm.cli.jobs import JobTarget, logs

    raise typer.Exit(logs(job, JobTarget(address, cluster), follow))


@app.command()
def stop(job: Job = None, address: Address = None, cluster: ClusterFile = None) -> None:
    """End a job, after a checkpoint."""
    from swarm.cli.jobs import JobTarget, stop

    raise typer.Exit(stop(job, JobTarget(address, cluster)))


@app.command()
def dashboard(
    output: Annotated[str, typer.Argument(help="A run's output.")],
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="The loopback port to serve it on.")] = None,
) -> None:
    """Show a run's dashboard from its output, while it trains or afterwards."""
    from swarm.cli.dashboard import dashboard

    dashboard(output, port)


@app.command()
def drain(seconds: Annotated[float, typer.Option(min=0, help="How long to wait for them.")] = 110) -> None:
    """Have the Ray actors on this node hand over, before it goes down."""
    from swarm.fleet.preemption import drain_actors

    if left := drain_actors(seconds):
        raise SwarmError(f"{left} worker(s) had not handed over after {seconds:g} s")


@app.command()
def serve(
    model: Annotated[str, typer.Argument(help="A hub name, a folder, an fsspec URL or a run's output.")],
    workers: Annotated[
        str | None,
        typer.Option(metavar="N|MIN:MAX", help="How many Ray actors; by default one a GPU. A range follows the load."),
    ] = None,
    requests_per_worker: Annotated[
        int | None, typer.Option(help="With MIN:MAX, the requests that fill a worker; by default 64, or 8 on a CPU.")
    ] = None,
    shrink_after: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="With MIN:MAX, how long spare workers stay; by default 60.")
    ] = None,
    prefill_workers: Annotated[
        int | None, typer.Option(min=0, help="How many of the actors only prefill prompts, for the others to decode.")
    ] = None,
    max_blocks: MaxBlocks = None,
    precision: Annotated[
        Precision | None, typer.Option(help="The number format; by default fp32 on CPUs and 16 bits on GPUs.")
    ] = None,
    threads: Threads = None,
    memory: Memory = None,
    revision: Annotated[str | None, typer.Option(help="A hub revision or, of a run's output, a step or best.")] = None,
    check_rate: Annotated[
        float | None, typer.Option(min=0, max=1, help="The share of volunteers' work that is checked.")
    ] = None,
    quantize: Annotated[str | None, typer.Option(metavar="int8|int4", help="Quantize the blocks' weights.")] = None,
    quantize_head: Annotated[str | None, typer.Option(metavar="int8", help="Quantize the API's LM head.")] = None,
    integer_products: Annotated[
        bool, typer.Option("--integer-products", help="On CPUs, round the inputs of quantized matrices to 8 bits.")
    ] = False,
    activations: Annotated[
        str | None, typer.Option(metavar="int8", help="Quantize the hidden states that sessions send.")
    ] = None,
    kv_cache: Annotated[
        str | None, typer.Option(metavar="int8", help="Keep keys and values in 8 bits, which is lossy.")
    ] = None,
    offload: Offload = None,
    offload_folder: Annotated[
        str | None, typer.Option(metavar="DIR", help="The workers' folder for --offload disk; by default their cache.")
    ] = None,
    cache_share: Annotated[
        float | None, typer.Option(help="The KV cache's share of the memory beside the weights.")
    ] = None,
    adapter: Adapters = None,
    draft: Draft = None,
    speculate: Speculate = None,
    max_requests: MaxRequests = None,
    head: Head = None,
    generation_config: GenerationConfig = True,
    cors_origin: CorsOrigins = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="The kind of device; by default GPUs, if there are any.")
    ] = None,
    gpus_per_worker: Annotated[
        str | None, typer.Option(metavar="SHARE", help="The share of a GPU that each worker takes, as in 0.5.")
    ] = None,
    parallel: Annotated[
        str | None, typer.Option(metavar="DEGREES", help="Give each worker several devices, as in tensor=2,expert=2.")
    ] = None,
    on_head: Annotated[bool | None, typer.Option(help="Whether workers may run on a Ray cluster's head node.")] = None,
    as_json: Json = False,
    listen: Listen = None,
    advertise: Advertise = None,
    state: StateFolder = None,
    http_port: HttpPort = None,
    https_port: HttpsPort = None,
    verbose: Verbose = False,
) -> None:
    """Serve a model's blocks to clients, until Ctrl-C."""
    supervise_if_job()
    _log_as("coordinator", verbose)
    from swarm.cli.serve import serve, worker_range
    from swarm.settings.parsing import parse_parallel

    options: dict[str, Any] = {
        "model": model,
        "revision": revision,
        **worker_range(workers),
        "requests_per_worker": requests_per_worker,
        "shrink_after": shrink_after,
        "prefill_workers": prefill_workers,
        "precision": precision and precision.value,
        "max_blocks": max_blocks,
        "threads": threads,
        "memory": memory,
        "device": device,
        "gpus_per_worker": gpus_per_worker,
        "parallel": None if parallel is None else parse_parallel(parallel),
        "on_head": on_head,
        "quantize": quantize,
        "quantize_head": quantize_head,
        "integer_products": integer_products,
        "activations": activations,
        "kv_cache": kv_cache,
        "offload_to": offload and offload.value,
        "offload_folder": offload_folder,
        "cache_share": cache_share,
        "checks": None if check_rate is None else {"rate": check_rate},
    }
    api: dict[str, Any] = {"draft": draft, "speculate": speculate, "max_requests": max_requests, "head": head}
    api |= {"generation_config": generation_config, "cors_origins": cors_origin}
    serve(options, api, adapter or [], as_json, ListenOptions(listen, advertise, state, (http_port, https_port)))


@app.command()
def api(
    invites: Annotated[
        list[str],
        typer.Argument(metavar="INVITE...", envvar="SWARM_INVITE", help="The invite for clients of each swarm."),
    ],
    adapter: Adapters = None,
    draft: Draft = None,
    speculate: Speculate = None,
    max_requests: MaxRequests = None,
    head: Head = None,
    generation_config: GenerationConfig = True,
    cors_origin: CorsOrigins = None,
    device: Annotated[
        str, typer.Option(metavar="cpu|cuda:N", help="The device for the embeddings, the LM head and a draft model.")
    ] = "cpu",
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads for the same.")] = None,
    as_json: Json = False,
    listen: Annotated[str | None, typer.Option(metavar="HOST", help="Where to answer HTTPS, as in 0.0.0.0.")] = None,
    advertise: Annotated[str | None, typer.Option(metavar="HOST", help="The name to put in its certificate.")] = None,
    state: Annotated[
        Path | None, typer.Option("--state", metavar="DIR", help="The folder for its ports, token and certificate.")
    ] = None,
    http_port: Annotated[int | None, typer.Option(min=0, max=65535, help="The loopback port of the API.")] = None,
    https_port: Annotated[int | None, typer.Option(min=0, max=65535, help="A TLS port for the same.")] = None,
    verbose: Verbose = False,
) -> None:
    """Answer the API for one or several served models, apart from their coordinators, until Ctrl-C."""
    _log_as("front end", verbose)
    from swarm.cli.api import api, parse_api_settings

    options: dict[str, Any] = {"draft": draft, "speculate": speculate, "max_requests": max_requests, "head": head}
    options |= {"generation_config": generation_config, "cors_origins": cors_origin}
    settings = parse_api_settings(options, adapter or [])
    api(invites, settings, device, threads, as_json, ListenOptions(listen, advertise, state, (http_port, https_port)))


@app.command()
def join(
    invite: Invite,
    device: Annotated[
        str | None,
        typer.Option(metavar="cpu|cuda:N|mps", help="The device to use; by default every GPU, or else the CPU."),
    ] = None,
    parallel: Annotated[
        str | None, typer.Option(metavar="DEGREES", help="Lend the devices in groups, as in tensor=2 or fsdp=4.")
    ] = None,
    memory: Memory = None,
    max_blocks: MaxBlocks = None,
    offload: Offload = None,
    threads: Threads = None,
    port: Annotated[
        int, typer.Option(min=0, max=65000, help="The port to listen on, if your router forwards one.")
    ] = 0,
    cache: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder for fetched weights.")] = None,
    cache_size: Annotated[str, typer.Option(metavar="SIZE", help="The most that the folder may hold.")] = "50GiB",
    hours: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[DAYS] [FROM-TO]", help="Work only then, as in 'mon-fri 22:00-07:00'. It may be repeated."
        ),
    ] = None,
    step_aside: Annotated[bool, typer.Option("--step-aside", help="Pause while other programs use the GPU.")] = False,
    idle_time: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long they must have left it alone; by default 5m.")
    ] = None,
    allow_loss: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE:NAME", help="Let a run use this loss, which you have installed. It may be repeated."
        ),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Lend this machine to a swarm, until Ctrl-C."""
    from swarm.cli.join import bytes_in, join
    from swarm.cli.operator import seconds_in
    from swarm.cli.volunteer.hours import Hours
    from swarm.cli.volunteer.supervisor import Availability
    from swarm.cli.volunteer.worker_process import WorkerProcessOptions

    _log_as("volunteer", verbose)
    if idle_time is not None and not step_aside:
        raise InputError("--idle-time needs --step-aside")
    idle_seconds = seconds_in(idle_time or "5m", "--idle-time") if step_aside else None
    options = WorkerProcessOptions(
        device=device,
        memory=bytes_in(memory, "--memory") if memory else None,
        max_blocks=max_blocks,
        threads=threads,
        port=port,
        cache=str(cache) if cache else None,
        cache_size=bytes_in(cache_size, "--cache-size"),
        offload=offload.value if offload else "",
        verbose=verbose,
        allowed_losses=allow_loss or (),
        parallel=parallel,
    )
    try:
        join(invite, options, Availability(Hours(hours or ()), idle_seconds), as_json)
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


@app.command(hidden=True)
def join_worker(options: str) -> None:
    """Be one of the worker processes of `swarm join`."""
    from swarm.cli.volunteer.worker_main import run_worker
    from swarm.cli.volunteer.worker_process import WorkerProcessOptions

    parsed = WorkerProcessOptions(**json.loads(options))
    _log_as("volunteer", parsed.verbose)
    run_worker(os.environ["SWARM_INVITE"], parsed)
    os._exit(0)  # A worker's threads may be in the middle of anything.


@app.command()
def pause(
    duration: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="Resume by itself after this long, as in 2h.")
    ] = None,
    now: Annotated[bool, typer.Option("--now", help="End the workers at once, with no hand-over.")] = False,
    as_json: Json = False,
) -> None:
    """Have `swarm join` on this machine hand over and free its memory, and wait for that."""
    from swarm.cli.operator import seconds_in
    from swarm.cli.volunteer.pause import pause

    pause(None if duration is None else seconds_in(duration, "--for"), now, as_json)


@app.command()
def resume(as_json: Json = False) -> None:
    """End the pause of `swarm join` on this machine."""
    from swarm.cli.volunteer.pause import resume

    resume(as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check that this machine can train and serve, without using the network."""
    from swarm.cli.doctor import doctor

    raise typer.Exit(doctor(as_json))


@app.command()
def invite(
    role: Annotated[InviteRole, typer.Option(help="What its holder may do.")] = InviteRole.worker,
    expires: Annotated[str | None, typer.Option(metavar="TIME", help="When its access ends, as in 12h or 7d.")] = None,
    state: StateFolder = None,
    swarm: Operator = None,
    as_json: Json = False,
) -> None:
    """Issue an invite, which can be revoked by itself."""
    from swarm.cli.operator import connect_as_operator, seconds_in
    from swarm.wire.access_pb2 import InviteRequest

    request = InviteRequest(role=role.value, seconds=seconds_in(expires) if expires else 0)
    with connect_as_operator(state, swarm) as coordinator:
        issued = coordinator.issue(request)
    if as_json:
        grant = issued.grant
        print(
            json.dumps({"invite": issued.invite, "id": grant.id, "role": grant.role, "expires": grant.expires or None})
        )
    else:
        print(issued.invite)
        print(f"to take it back: swarm revoke {issued.grant.id}", file=sys.stderr)


@app.command()
def revoke(
    invite: Annotated[str, typer.Argument(help="An invite, or its id.")],
    state: StateFolder = None,
    swarm: Operator = None,
) -> None:
    """End an invite, and the access of everybody who came with it."""
    from swarm.cli.operator import connect_as_operator

    with connect_as_operator(state, swarm) as coordinator:
        coordinator.revoke(invite)
    print("revoked")


@app.command()
def remove(
    worker: Annotated[str, typer.Argument(help="The worker's id.")], state: StateFolder = None, swarm: Operator = None
) -> None:
    """Put a worker out of the swarm. Revoke its invite to keep its machine out."""
    from swarm.cli.operator import connect_as_operator

    with connect_as_operator(state, swarm) as coordinator:
        coordinator.remove(worker)
    print("removed")


@app.command()
def chat(
    invite: Invite,
    model: Annotated[str | None, typer.Option(help="Your own copy of the served model.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in a reply.")] = 512,
    temperature: Annotated[
        float, typer.Option(min=0, max=100, help="The sampling temperature; 0 takes the likeliest token.")
    ] = 0.6,
    seed: Annotated[int | None, typer.Option(help="A seed for repeatable sampling.")] = None,
) -> None:
    """Talk to a served model, a line at a time."""
    from swarm.wire.auth.pki import parse_invite

    parse_invite(invite)
    from swarm.cli.chat import chat

    chat(invite, model, system, max_new_tokens, temperature, seed)


@app.command()
def status(invite: Invite, as_json: Json = False) -> None:
    """Show a swarm's workers, coverage and progress."""
    from swarm.cli.status import status

    status(invite, as_json)


@app.command()
def export(
    output: Annotated[str, typer.Argument(help="A run's output.")],
    dest: Annotated[str, typer.Argument(help="A new or empty folder, or an earlier export.")],
    step: Annotated[int | None, typer.Option(help="The step to export; by default the newest checkpoint.")] = None,
    best: Annotated[bool, typer.Option("--best", help="Export the checkpoint with the lowest held-out loss.")] = False,
    precision: Annotated[Precision, typer.Option(help="The number format of the exported weights.")] = Precision.fp32,
    merge: Annotated[bool, typer.Option("--merge", help="Add a LoRA run's adapter into the model's weights.")] = False,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The base model of a LoRA run, if it has moved.")
    ] = None,
) -> None:
    """Write a checkpoint as a Hugging Face model folder, or a LoRA run's as a PEFT folder."""
    if best and step is not None:
        raise InputError("give either --step or --best")
    from swarm.storage.export import export

    warn = functools.partial(print, file=sys.stderr)
    exported = export(output, dest, "best" if best else step, precision, warn, merge, base)
    print(f"exported step {exported} to {dest}")


@app.command()
def compress(
    model: Annotated[str, typer.Argument(help="A hub name, a folder, an fsspec URL or a run's output.")],
    dest: Annotated[str, typer.Argument(help="A new or empty folder, or that of a compression to resume.")],
    data: Annotated[list[str], typer.Option(metavar="PATH", help="Calibration data, in any form that a run reads.")],
    quantize: Annotated[str | None, typer.Option(metavar="int4|int8", help="Quantize the blocks' weights.")] = None,
    group_size: Annotated[
        int | None, typer.Option(help="How many weights share a scale; by default 32 for int4, and a row for int8.")
    ] = None,
    sparsity: Annotated[
        str | None, typer.Option(metavar="SHARE|2:4", help="Set this share of the blocks' weights to zero.")
    ] = None,
    drop_blocks: Annotated[int, typer.Option(min=0, help="Remove this many blocks.")] = 0,
    width: Annotated[
        float, typer.Option(metavar="SHARE", help="Keep this share of the MLPs' channels and the attention's heads.")
    ] = 1.0,
    samples: Annotated[int, typer.Option(min=1, help="How many sequences to calibrate on.")] = 128,
    seq_len: Annotated[int | None, typer.Option(min=2, help="The tokens in a sequence; by default 1,024.")] = None,
    eval_data: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Data to score; by default a held-out part of --data.")
    ] = None,
    eval_samples: Annotated[int, typer.Option(min=1, help="How many sequences to score.")] = 16,
    data_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A key of a run file's data, as in columns.text=body.")
    ] = None,
    revision: Annotated[str, typer.Option(help="A revision on the hub or, for a run's output, a step.")] = "main",
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda:N", help="The device to use; by default a GPU, if there is one.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write a smaller model, a block at a time. Every method loses some quality, and the command reports how much."""
    _log_as("compress", verbose)
    from swarm.cli.compress import compress
    from swarm.compress.options import CompressOptions

    options = CompressOptions(
        data=data,
        eval_data=eval_data or [],
        data_option=data_option or [],
        samples=samples,
        eval_samples=eval_samples,
        seq_len=seq_len,
        quantize=quantize,
        group_size=group_size,
        sparsity=sparsity,
        drop_blocks=drop_blocks,
        width=width,
        revision=revision,
    )
    compress(model, dest, options, device, threads, as_json)


@app.command()
def plan(
    target: Annotated[
        str, typer.Argument(metavar="RUN.yaml|MODEL", help="A run file, or a model, whose config alone is read.")
    ],
    overrides: Overrides = None,
    workers: Annotated[
        list[int] | None,
        typer.Option(min=1, max=4096, help="How many workers. Repeat it, and the rest, for each kind."),
    ] = None,
    nodes: Annotated[
        list[int] | None,
        typer.Option(min=1, max=4096, help="How many nodes, in place of --workers. Their degrees are then chosen."),
    ] = None,
    gpus_per_node: Annotated[
        list[int] | None, typer.Option(min=1, max=4096, help="With --nodes, how many GPUs each has; by default 1.")
    ] = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(metavar="TYPE", help="A GPU such as H100, for --memory, --tflops and --node-link."),
    ] = None,
    memory: Annotated[
        list[str] | None, typer.Option(metavar="SIZE", help="A GPU's memory. Without it, this machine is measured.")
    ] = None,
    tflops: Annotated[
        list[float] | None, typer.Option(min=1e-3, max=1e6, help="The TFLOP/s that a GPU sustains; by default 40.")
    ] = None,
    host_memory: Annotated[
        list[str] | None, typer.Option(metavar="SIZE", help="The host's memory for each GPU; by default 32GiB.")
    ] = None,
    link: Annotated[
        list[str] | None, typer.Option(metavar="RATE", help="A worker's or node's bandwidth each way, as in 500Mb/s.")
    ] = None,
    round_trip: Annotated[
        list[float] | None, typer.Option(metavar="MS", min=0, max=10_000, help="The round trip between workers.")
    ] = None,
    workers_per_node: Annotated[
        list[int] | None, typer.Option(min=1, max=4096, help="How many workers share a node; by default 1.")
    ] = None,
    node_link: Annotated[
        list[str] | None,
        typer.Option(metavar="nvlink|pcie|RATE", help="The link within a node; between GPUs, by default pcie."),
    ] = None,
    price: Annotated[list[float] | None, typer.Option(help="What a node costs an hour.")] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="COUNT", help="The tokens to train on, as in 2B; by default the run file's.")
    ] = None,
    deadline: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Find the cheapest mix of the nodes that is done in time, as in 3d."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Choose a layout for given hardware, with its memory and speed, and say why."""
    from swarm.cli.operator import seconds_in
    from swarm.cli.plan_options import describe_workers, settings_to_plan, token_count
    from swarm.scheduling.worker_kinds import least_workers

    if workers and nodes:
        raise InputError("give --workers or --nodes, not both")
    settings = settings_to_plan(target, overrides or [])
    given: dict[str, Any] = {"memory": memory, "tflops": tflops, "host_memory": host_memory}
    given |= {"link": link, "round_trip": round_trip}
    given |= {"workers_per_node": workers_per_node, "gpus_per_node": gpus_per_node, "node_link": node_link}
    given |= {"gpu": gpu, "price": price}
    usual = max(1, settings.workers.max) if settings.workers else least_workers(settings.worker_kinds)
    kinds = describe_workers(nodes or workers or [usual], given, bool(nodes), bool(settings.parallel))
    count = None if tokens is None else token_count(tokens)
    seconds = None if deadline is None else seconds_in(deadline, "--deadline")
    from swarm.cli.plan import plan
    from swarm.cli.plan_prices import Goal

    plan(settings, kinds, as_json, Goal(count, seconds))


@app.command()
def simulate(
    trace: Annotated[Path, typer.Argument(help="A CSV file with rows of milliseconds,add|remove,node.")],
    parameters: Annotated[float, typer.Option(min=1e6, max=1e13, help="The model's parameter count.")] = 1e9,
    stages: Annotated[int, typer.Option(min=1, max=128, help="The number of pipeline stages.")] = 4,
    hidden_size: Annotated[int, typer.Option(min=1, help="The model's hidden size.")] = 2048,
    step_tokens: Annotated[int, typer.Option(min=1, help="The tokens in a step.")] = 1 << 22,
    microbatch_tokens: Annotated[int, typer.Option(min=1, help="The tokens in a microbatch.")] = 1 << 14,
    tflops: Annotated[float, typer.Option(min=1e-3, max=1e6, help="The TFLOP/s that a worker sustains.")] = 40,
    gbits: Annotated[float, typer.Option(min=1e-3, max=1e6, help="Gb/s of a worker's link, each way.")] = 2,
    latency_ms: Annotated[float, typer.Option(min=0, max=1000, help="The latency of a link, one way.")] = 1,
    notice: Annotated[float, typer.Option(min=0, max=3600, help="Seconds of warning before a preemption.")] = 0,
    checkpoint_minutes: Annotated[float, typer.Option(min=0.01, help="The time between checkpoints.")] = 10,
    rebalance: Annotated[bool, typer.Option(help="Move workers and blocks between stages.")] = True,
    backup: Annotated[bool, typer.Option(help="Keep backups in the workers' memory.")] = True,
    auto_stages: Annotated[bool, typer.Option("--auto-stages", help="Let the number of stages change.")] = False,
    memory_gib: Annotated[float | None, typer.Option(min=1e-3, max=1e6, help="A worker's GPU memory.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Restart from a checkpoint at each preemption.")] = False,
    seed: Annotated[int, typer.Option(help="The seed of the simulation.")] = 0,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw throughput over time.")] = None,
    as_json: Json = False,
) -> None:
    """Replay a preemption trace through the real scheduler, on virtual time."""
    from swarm.cli.simulate import simulate
    from swarm.simulation.replay import Scenario

    scenario = Scenario(
        parameters=parameters,
        stages=stages,
        hidden_size=hidden_size,
        tokens_per_step=step_tokens,
        tokens_per_microbatch=microbatch_tokens,
        flops=tflops * 1e12,
        bits_per_second=gbits * 1e9,
        latency=latency_ms / 1000,
        notice=notice,
        checkpoint_minutes=checkpoint_minutes,
        rebalance=rebalance,
        backup=backup,
        is_stage_count_fixed=not auto_stages,
        memory=int(memory_gib * 2**30) if memory_gib else Scenario.memory,
        restart=restart,
        seed=seed,
    )
    simulate(trace, scenario, plot, as_json)


def _explain(error: Exception) -> int:
    """Print an error, and return the exit status."""
    line = (
        describe(error) if isinstance(error, BrokenPipeError) else error_log.log_exception(error, "running the command")
    )
    print("swarm:", "".join(filter(str.isprintable, line)), file=sys.stderr, flush=True)
    return 2 if isinstance(error, InputError) else 1


def main() -> None:
    gc.set_threshold(50_000)  # The collector would take a sixth of the time that torch and transformers take to load.
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "GRPC_VERBOSITY": "ERROR", "HF_HUB_DISABLE_TELEMETRY": "1"}
    os.environ.update(quiet | dict(os.environ))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    error_log.catch_unhandled()
    try:
        app()
    except (SwarmError, OSError) as error:
        sys.exit(_explain(error))
    except Exception as error:
        _explain(error)
        sys.exit(CRASHED)
