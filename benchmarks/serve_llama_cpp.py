"""llama.cpp as a baseline: built for this processor from the llama-cpp-python source release, and driven by its C API.

python -m benchmarks.serve_llama_cpp [FOLDER]   # Only builds it, which needs cmake and a C++ compiler.

Everything goes into one folder, and nothing is installed into the running environment.
"""

import ctypes
import itertools
import math
import os
import statistics
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download

VERSION = "0.3.36"
DEFAULT_FOLDER = Path(__file__).parent.parent / ".tools" / "llama"
# The GGUF types that match each of our weight formats. Q4_1 has a scale and an offset for 32 weights, as our int4 has.
GGUF_TYPES = {"16-bit": ["bf16", "f16"], "int8": ["q8_0"], "int4": ["q4_1"]}
_PACKAGES = "diskcache", "sentencepiece"  # The bindings and the converter import these, and swarm does not need them.
_CMAKE_OPTIONS = "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"
_LEFT_OUT = "COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP"
_CONTEXT = 256  # Tokens for each sequence.


def _run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(f"{' '.join(result.args)} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")


class LlamaCppBuild:
    """The source, the compiled library and the converted models, each made when it is first needed."""

    def __init__(self, folder=DEFAULT_FOLDER):
        self._folder = Path(folder).resolve()
        self._source = self._folder / f"llama_cpp_python-{VERSION}"
        self._vendored = self._source / "vendor" / "llama.cpp"
        self._packages = self._folder / "packages"
        built = self._source / "built"
        if not built.exists():
            print(f"building llama.cpp in {self._folder}, which takes some minutes", file=sys.stderr, flush=True)
            self._download()
            self._compile()
            built.touch()
        self.api = self._import_bindings()

    def _download(self):
        pip = sys.executable, "-m", "pip"
        name = "llama-cpp-python"
        _run(*pip, "download", "--no-deps", "--no-binary", name, "--dest", self._folder, f"{name}=={VERSION}")
        with tarfile.open(f"{self._source}.tar.gz") as archive:
            archive.extractall(self._folder, filter="data")
        _run(*pip, "install", "--no-deps", "--upgrade", "--target", self._packages, *_PACKAGES)

    def _compile(self):
        build = self._source / "build"
        left_out = [f"-DLLAMA_BUILD_{part}=OFF" for part in _LEFT_OUT]
        _run("cmake", "-S", self._vendored, "-B", build, *_CMAKE_OPTIONS, *left_out)
        _run("cmake", "--build", build, "--target", "llama", "--parallel", os.cpu_count())

    def _import_bindings(self):
        os.environ["LLAMA_CPP_LIB_PATH"] = str(self._source / "build" / "bin")
        sys.path += [str(self._source), str(self._packages)]
        import llama_cpp
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        llama_cpp.llama_backend_init()
        return llama_cpp

    def gguf(self, model, gguf_type):
        """Return the file of a hub model in one GGUF type."""
        path = self._folder / f"{model.rpartition('/')[2]}-{gguf_type}.gguf"
        if not path.exists():
            unfinished = path.with_suffix(".part")
            if gguf_type.startswith("q4"):
                self._quantize(self.gguf(model, "bf16"), gguf_type, unfinished)
            else:
                self._convert(model, gguf_type, unfinished)
            unfinished.rename(path)
        return path

    def _convert(self, model, gguf_type, target):
        source = snapshot_download(model, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"])
        converter = self._vendored / "convert_hf_to_gguf.py"
        environment = os.environ | {"PYTHONPATH": str(self._packages)}
        _run(sys.executable, converter, source, "--outtype", gguf_type, "--outfile", target, env=environment)

    def _quantize(self, source, gguf_type, target):
        options = self.api.llama_model_quantize_default_params()
        options.ftype = getattr(self.api, f"LLAMA_FTYPE_MOSTLY_{gguf_type.upper()}")
        if self.api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp cannot quantize {source}")


class LlamaCpp:
    """Greedy generation for a batch of sequences in this process, with no server or HTTP in the way."""

    def __init__(self, build, path, sequences, threads, flash_attention, unified_kv, context=_CONTEXT):
        api = self._api = build.api
        self.settings = f"{path.stem.rpartition('-')[2]}, flash attention {'on' if flash_attention else 'off'}"
        if unified_kv:
            self.settings += ", unified KV cache"
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = sequences * context
        options.n_seq_max = sequences
        options.n_threads = options.n_threads_batch = threads
        options.kv_unified = unified_kv
        if flash_attention:
            options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        else:
            options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._context = api.llama_init_from_model(self._model, options)
        self._batch = api.llama_batch_init(options.n_batch, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def generate(self, prompts, new_tokens):
        """Return the new tokens of each prompt. The prompts are lists of ids, all of one length."""
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        steps = [self._decode(prompts, 0)]
        while len(steps) < new_tokens:
            position = len(prompts[0]) + len(steps) - 1
            steps.append(self._decode([[token] for token in steps[-1]], position))
        return [list(tokens) for tokens in zip(*steps, strict=True)]

    def loss(self, row):
        """Return the mean cross-entropy of a list of ids."""
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        self._decode([row], 0, keeps_all_logits=True)
        logits = np.ctypeslib.as_array(self._api.llama_get_logits(self._context), (len(row), self._vocabulary))
        return torch.nn.functional.cross_entropy(torch.from_numpy(logits[:-1]), torch.tensor(row[1:])).item()

    def _decode(self, rows, start, keeps_all_logits=False):
        """Run all rows as one batch, and return the likeliest token after each."""
        batch = self._batch
        index = 0
        last_indices = []
        for sequence, row in enumerate(rows):
            for offset, token in enumerate(row):
                batch.token[index] = token
                batch.pos[index] = start + offset
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = sequence
                batch.logits[index] = keeps_all_logits or offset == len(row) - 1
                index += 1
            last_indices.append(index - 1)
        batch.n_tokens = index
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = (self._api.llama_get_logits_ith(self._context, index) for index in last_indices)
        return [int(np.ctypeslib.as_array(row, (self._vocabulary,)).argmax()) for row in logits]

    def close(self):
        self._api.llama_batch_free(self._batch)
        self._api.llama_free(self._context)
        self._api.llama_model_free(self._model)


def llama_cpp_perplexity(build, path, rows):
    llama = LlamaCpp(build, path, 1, torch.get_num_threads(), True, False, context=len(rows[0]))
    losses = [llama.loss(row) for row in rows]
    llama.close()
    return math.exp(statistics.mean(losses))


def fastest_llama_cpp(build, model, weights, threads, prompts, new_tokens):
    """Try each GGUF type of a weight format with each kind of attention and KV cache, and return the fastest."""
    unified_choices = [False, True] if len(prompts) > 1 else [False]
    seconds = {}
    for gguf_type, flash_attention, unified_kv in itertools.product(
        GGUF_TYPES[weights], [True, False], unified_choices
    ):
        llama = LlamaCpp(build, build.gguf(model, gguf_type), len(prompts), threads, flash_attention, unified_kv)
        llama.generate([prompt[:2] for prompt in prompts], 2)  # The first call reads the file.
        start = time.perf_counter()
        llama.generate(prompts, new_tokens)
        seconds[llama] = time.perf_counter() - start
    fastest, *others = sorted(seconds, key=seconds.get)
    for llama in others:
        llama.close()
    return fastest


if __name__ == "__main__":
    LlamaCppBuild(*sys.argv[1:])
