"""`LMConfigs`: every key, and the hooks that a subclass may override. `options/` has the options."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from labml import logger, tracker
from labml.logger import Text
from labml_helpers.train_valid import BatchIndex, TrainValidConfigs
from torch import Tensor, nn

from ..devices import PRECISIONS, device_problem
from ..labml_fixes import track_quietly
from ..language_model import LanguageModel
from ..models.transformer import HASH_FACTORS
from ..objectives import Objective
from ..reporting.writers import WRITERS
from ..runs import Run
from ..settings import setting
from ..text.dataset import TextDataset
from ..text.files import encoding_problem
from ..text.loaders import Batch
from ..text.reading import DOCUMENT_UNITS, FILE_FORMATS, ReadOptions
from ..training.loop import Every
from ..training.schedule import Progress
from . import assembly, auto, checks
from .base import CheckedConfigs
from .choices import resolve
from .nested import DeviceConfigs, SampleConfigs
from .optimizer import OptimizerConfigs, with_optimizer_key, with_optimizer_settings
from .placement import placing_model
from .presets import PRESETS
from .resolution import resolution

_SAMPLE_TEMPERATURE = 0.8


def _callbacks_problem(callbacks: list[Any]) -> str | None:
    return (
        None
        if all(isinstance(each, Every) for each in callbacks)
        else "callbacks must be a list of labml_lm.Every(steps, function)."
    )


class LMConfigs(CheckedConfigs, TrainValidConfigs):
    """Trains a language model. Nothing is computed until it is read."""

    text: TextDataset = setting(
        "python_docs", "The corpus: an option, a file, a folder, a glob or a list of those.", reader="_files"
    )
    valid_text: Any = setting(None, "Validation text. Without it, a tenth of `text` is held out.")
    test_text: Any = setting(None, "Test text, for `evaluate --split test`.")
    encoding: str = setting("utf-8", "The encoding of files that have no byte-order mark.", check=encoding_problem)
    file_format: str = setting(
        "auto", "What the files hold, where their names and first lines mislead.", choices=FILE_FORMATS
    )
    text_column: str = setting(
        "text", "A table's column, a path such as translation.en, or a template such as '{a} {b}'."
    )
    documents: str = setting("file", "What one document is in a plain text file.", choices=DOCUMENT_UNITS)
    document_separator: str = setting(ReadOptions.document_separator, "A text that ends a document. Empty for none.")
    shuffle_documents: bool = setting(
        True, "Order the documents by a hash of their content, and not as the files do.", is_fixed=True
    )
    strict_split: bool = setting(
        True, "Keep the held-out text near a tenth, and free of long stretches that training holds.", is_fixed=True
    )
    document_length: int = setting(
        "_mean_document_length",
        "The mean tokens in a document, or 0 for running text. Above 0, samples are whole documents.",
        minimum=0,
    )
    source: str | list[str] | None = setting(None, "Pairs: the file of sources or, if `text` is a table, their column.")
    target: str | list[str] | None = setting(None, "Pairs: the file of targets, or their column.")
    valid_source: str | list[str] | None = setting(
        None, "Pairs: the validation sources. Without them, some pairs are held out."
    )
    valid_target: str | list[str] | None = setting(None, "Pairs: the validation targets.")
    chat: bool = setting(
        False,
        "Learn the assistant's turns, through a chat template. By default, for a table with a `messages` column, and "
        "for pairs that go to a chat model or follow other training.",
        is_fixed=True,
    )
    tokenizer: Callable = setting(
        "character",
        "An option, hf:NAME, or a function from text to a list of strings.",
        reader="_pretrained",
        is_fixed=True,
    )
    vocab_size: int | None = setting(
        None, "The most tokens in the vocabulary. For bpe, 4,096 by default.", minimum=3, maximum=1 << 24, is_fixed=True
    )
    min_count: int | None = setting(
        None, "Rarer tokens are unknown. For words, 2 unless the text has <unk>.", minimum=1, is_fixed=True
    )
    n_tokens: int = setting(
        "_vocabulary_size", "The size of the vocabulary, which follows from the text.", minimum=1, is_fixed=True
    )

    preset: str | None = setting(
        None,
        "Sizes and rates. By default auto, or small if the length is not in seconds.",
        choices=[*PRESETS, "auto"],
        is_fixed=True,
    )
    init_from: str | None = setting(
        None, "A run whose weights, shape and tokenizer this one starts from.", is_fixed=True
    )
    objective: Objective = setting("autoregressive", "What the model learns to do.", is_fixed=True)
    model: nn.Module = setting("transformer", "An option, hf:NAME, or a module.", reader="_pretrained", is_fixed=True)
    lora_rank: int = setting(
        0, "Above 0, train only LoRA adapters of this rank. For hf:NAME.", minimum=0, maximum=4096, is_fixed=True
    )
    d_model: int = setting(512, "The model's width.", minimum=2, maximum=65_536, is_fixed=True)
    n_layers: int = setting(6, "Its depth.", minimum=1, maximum=1024, is_fixed=True)
    n_heads: int = setting(8, "Attention heads.", minimum=1, is_fixed=True)
    ff_ratio: float = setting(
        4, "The feed-forward layers' width, as a multiple of d_model.", minimum=0.5, maximum=64, is_fixed=True
    )
    n_local_layers: int = setting(
        0, "How many of the first layers do without attention. The last always has it.", minimum=0, is_fixed=True
    )
    ngram_rows: int = setting(
        0, "Rows in the table of hashed n-gram embeddings. 0 leaves it out.", minimum=0, maximum=1 << 26, is_fixed=True
    )
    ngram_order: int = setting(
        4, "The tokens in the longest n-gram of that table.", minimum=2, maximum=len(HASH_FACTORS), is_fixed=True
    )
    ngram_lookahead: bool = setting(False, "Diffusion: the n-grams also reach past their token.", is_fixed=True)
    mix_reach: int = setting(
        2, "How many neighbours on a side each layer's convolution reads.", minimum=1, maximum=32, is_fixed=True
    )
    embedding_skip: bool = setting(False, "Add a learnt share of the embeddings before each layer.", is_fixed=True)
    match_model: bool = setting(
        False, "Show the model the token that stood among the same neighbours elsewhere in its window.", is_fixed=True
    )
    pointer: bool = setting(
        False, "Let the model copy a token from its context, as rare words and names need.", is_fixed=True
    )
    feed_forward: Callable = setting("gelu", "From a layer's number to its feed-forward module.", is_fixed=True)
    attention: Callable = setting("multi_head", "From a layer's number to its attention module.", is_fixed=True)
    norm: Callable = setting("layer_norm", "From a layer's number to a norm. It is called for each.", is_fixed=True)
    position_bias: Callable | None = setting(
        "none", "From the queries' and the keys' positions to a term for the attention logits.", is_fixed=True
    )
    dropout: float = setting(0.0, "The share of activations to drop in training.", minimum=0, below=1)

    seq_len: int = setting(
        512,
        "Tokens in a sequence. For pairs and chats, the most that one may have.",
        minimum=1,
        maximum=1 << 20,
        is_fixed=True,
    )
    batch_size: int = setting(
        16,
        "Sequences in one optimizer step, over all processes and micro-batches.",
        minimum=1,
        maximum=1 << 20,
        is_fixed=True,
    )
    accumulation_steps: int = setting(
        1, "Micro-batches in each process. More need less memory, and give the same gradient.", minimum=1
    )
    train_loader: Any = setting("shuffled_train_loader", "Yields (data, target), each [seq_len, batch].", is_fixed=True)
    valid_loader: Any = setting("shuffled_valid_loader", "Either option scores every target once.")
    dataloader_shuffle_with_replacement: bool = setting(False, "Draw training windows with replacement.", is_fixed=True)
    reshuffle_after: int = setting(
        1,
        "So many epochs share one random order of the training windows. Each later one has its own.",
        minimum=1,
        is_fixed=True,
    )

    epochs: float | None = setting(
        None, "The length in passes over the text. Of several lengths, the first reached ends the run.", above=0
    )
    max_steps: int | None = setting(None, "The length in optimizer steps.", minimum=1)
    max_seconds: float | None = setting(None, "The length in seconds of training.", above=0)
    stop_after_steps: int | None = setting(None, "Pause at this step, and leave the schedule alone.", minimum=1)
    optimizer: torch.optim.Optimizer = setting(
        "_optimizer", "See optimizer.*. A name such as AdamW sets optimizer.optimizer."
    )
    schedule: Callable = setting("linear", "From the share of the run that is done to a factor for the learning rate.")
    decay_share: float = setting(
        0.0, "The linear schedule falls to zero over this last share of the run.", minimum=0, maximum=1
    )
    loss_func: Callable = setting("cross_entropy", "From the logits and the target to the mean loss.")
    mask_skew: float = setting(
        0.0, "Diffusion: how much training favours lightly masked sequences. 0 is even.", minimum=0, maximum=1
    )
    sampled_softmax: int = setting(
        0, "Train against so many drawn tokens, if the vocabulary has over twice as many. 0 takes it all.", minimum=0
    )
    accuracy: Any = setting("_accuracy", "A labml metric, which is called with the logits and the target.")
    grad_norm_clip: float | None = setting(1.0, "The largest gradient norm. None or 0 does not clip.", minimum=0)
    seed: int = setting(
        0, "Seeds the model, the order of the data and dropout.", minimum=0, maximum=2**63, is_fixed=True
    )

    device: torch.device = setting(
        "auto",
        "auto, cpu, cuda, cuda:N or mps. auto takes CUDA if it passes a trial, and else the CPU.",
        reader="_device",
        check=lambda name: device_problem(str(name)) if not hasattr(name, "_primary") else None,
    )
    precision: str = setting(
        "auto", "Of training. auto picks bfloat16 where it is faster.", choices=["auto", *PRECISIONS]
    )
    compile: bool | None = setting(
        None, "Use torch.compile. By default, a long run on CUDA does, and a short one replays CUDA graphs."
    )
    activation_checkpointing: bool = setting(False, "Save memory by running each layer again in the backward pass.")
    parallel: str = setting(
        "ddp", "Under torchrun: a copy of the model in each process, or a share of it.", choices=["ddp", "fsdp"]
    )

    valid_every: int | None = setting(
        None, "Validate and sample every so many steps. By default, a few times in a run.", minimum=1
    )
    inner_iterations: int | None = setting(None, "Validate and sample so many times in an epoch.", minimum=1)
    valid_tokens: int = setting(
        "_affordable_tokens",
        "Past this many, validation uses a fixed subset. By default, what the run can afford.",
        minimum=1,
    )
    log_every: int = setting(10, "Track the training figures every so many steps.", minimum=1)
    prompt: str = setting("_start_of_text", "What samples go on from. By default, the start of the training text.")
    prompt_separator: str = setting(
        "_natural_separator", "What stands between sampled tokens. By default, the tokenizer's own."
    )
    sample_length: int = setting(120, "Tokens in the greedy and in the drawn sample of each validation.", minimum=0)
    samples: SampleConfigs = setting("_samples", "See samples.*.")
    callbacks: list = setting(
        (), "Your own periodic actions: a list of Every(steps, function).", check=_callbacks_problem
    )
    writers: list[str] = setting((), "Where else to send metrics and samples.", choices=WRITERS)
    is_save_models: bool = setting(True, "Keep the last and the best checkpoint.")
    allow_code_change: bool = setting(
        False, "Load or resume a model of your own although its code now gives other outputs."
    )
    save_every: int | None = setting(None, "Also save every so many steps. By default, every ten minutes.", minimum=1)

    lm: LanguageModel  # the model as it stands, to generate and score with in a hook or a callback
    progress: Progress  # its `steps`, `tokens` and `seconds`

    def init(self) -> None:
        """Runs once, before the first step."""
        tracker.set_scalar("loss.*", True)
        tracker.set_scalar("accuracy.*", True)

    def loss(self, batch: Batch) -> Tensor:
        """The mean loss over the targets of a batch, which is on the device. It serves training and validation."""
        return assembly.forward_of(self)(batch).loss

    def other_metrics(self, output: Tensor, target: Tensor) -> None:
        """Gets the logits and the target of each batch, to track what you like."""

    def step(self, batch: Batch, batch_idx: BatchIndex) -> None:
        """Updates the model or, in validation, measures it. docs/extending.md says what an override takes on."""
        if self.mode.is_train:
            resolution(self).trainer.step(batch)
        else:
            track_quietly(resolution(self).trainer.validate.step(batch))

    def sample(self) -> None:
        """Runs after each validation, without dropout or gradients."""
        if self.sample_length and resolution(self).dataset_in_use:
            data, seed = resolution(self).data, self.seed + self.progress.steps
            # The greedy sample repeats from run to run, but it soon loops, which hides what the model has learnt.
            greedy = [("", 0.0)] * self.objective.shows_greedy_sample
            for label, temperature in [*greedy, ("drawn: ", _SAMPLE_TEMPERATURE)]:
                [sample] = data.samples(self.lm, self.prompt, 1, self.sample_length, temperature=temperature, seed=seed)
                logger.log([(label + sample.prompt, Text.subtle), (sample.text, Text.value)])

    def run(self) -> Run:
        """Train, inside `with experiment.start():`."""
        return assembly.train(self)

    # Where this class takes part in labml's reading of a key.

    _nested = {"optimizer": OptimizerConfigs, "device": DeviceConfigs, "samples": SampleConfigs}  # noqa: RUF012
    _refused = (
        "trainer", "validator", "training_loop", "loop_count", "loop_step", "save_models_interval", "lm", "progress",
        "mode",
    )  # fmt: skip
    _has_presets = True

    def _flat(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return with_optimizer_key(self, super()._flat(values))

    def _problems(self) -> list[str]:
        return checks.missing_origin(self) or super()._problems() or checks.problems(self)

    def _suggested(self) -> dict[str, Any]:
        return resolve(resolution(self).choices, resolution(self).automatic)

    def _computing(self, name: str) -> AbstractContextManager[None]:
        auto.choose_before(self, name)
        return placing_model(self) if name == "model" else nullcontext()

    def _finished(self, name: str, value: Any) -> Any:
        return super()._finished(name, with_optimizer_settings(self, value) if name == "optimizer" else value)


class NLPAutoRegressionConfigs(LMConfigs):
    """The same trainer, with the defaults of labml_nn's class of this name: Adam, no schedule and no preset."""

    text = "tiny_shakespeare"  # type: ignore[assignment]
    epochs = 10
    inner_iterations = 1
    sample_length = 25
    precision = "float32"
    is_log_model_params_grads: bool = setting(False, "Has no effect: these are tracked before each validation.")
    is_log_model_activations: bool = setting(False, "Has no effect: these are tracked before each validation.")

    _has_presets = False
