"""Decides whether the name of an option or a variable says that its value is secret."""

import re
from functools import lru_cache

# A name is secret by its last words. They are compared in lower case, joined by underscores.
_KINDS_OF_KEY = (
    "api|access|secret|private|auth|license|account|app|client|encryption|signing|subscription|service"
    "|wandb|openai|anthropic|comet|hf|aws"
)
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|apikey|secretkey|accesskey|authtoken|accesstoken|apitoken"
    rf"|(^|_)(secret|token|credentials?|authorization|access_key_id|({_KINDS_OF_KEY})_key)"
    r"|(mysql|db|database|redis|smtp|proxy|ftp|user|admin)_(pwd|pass))(_?[0-9]+)?$"
)
_NOT_SECRET_NAME = re.compile(
    r"^(no|ask|prompt)_"
    r"|(^|_)(eos|bos|eot|eod|eol|eoi|boi|sos|pad|padding|unk|unknown|mask|sep|separator|cls|class|start|end"
    r"|stop|begin|special|per|max|min|num|first|last|next|new|image|img|video|audio|blank|prefix|suffix|middle"
    r"|placeholder|initializer|delimiter|sentinel|think|instance|by|to|of|text|turn)_token(_?[0-9]+)?$"
)


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Return whether an option or variable of this name holds a secret, as `--hf-token` does."""
    words = "_".join(words_of(name))
    return bool(_SECRET_NAME.search(words)) and not _NOT_SECRET_NAME.search(words)
