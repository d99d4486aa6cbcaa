"""The `generation_config` section."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from launcher.config.sections.base import OneOrMore, Section, Text


class GenerationConfig(Section):
    """How answers are decoded. A key left out comes from the model's generation_config.json."""

    max_new_tokens: PositiveInt | None = None
    """The most tokens in an answer. Left out, 512."""
    max_length: PositiveInt | None = None
    """The most tokens in the prompt and the answer together. As in MindFormers, max_new_tokens wins over it."""
    do_sample: bool | None = None
    """False always takes the likeliest token."""
    temperature: NonNegativeFloat | None = None
    """Divides the logits before sampling. 0 is greedy."""
    top_k: NonNegativeInt | None = None
    """Sample from this many of the likeliest tokens. 0 means all."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sample from the fewest tokens whose probabilities add up to this."""
    min_p: float | None = Field(None, ge=0, le=1)
    """Leave out tokens that are less likely than this fraction of the likeliest."""
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    """Above 1, makes tokens of the prompt and the answer so far less likely."""
    presence_penalty: float | None = Field(None, ge=-1000, le=1000)
    """Taken from the logit of each token that is already in the answer."""
    stop_strings: OneOrMore[Text] | None = None
    """Text that ends the answer and is left out of it."""
    eos_token_id: OneOrMore[NonNegativeInt] | None = None
    """Ids that end the answer."""
    num_return_sequences: PositiveInt | None = None
    """How many answers to sample for each prompt."""
    logprobs: bool | None = None
    """Save the log-probability of each new token."""
    ignore_eos: bool | None = None
    """Go on past stop tokens, up to the length limit."""
