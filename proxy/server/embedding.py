"""Sets up the embedding models, as far as that can be done without loading any."""

import os

from proxy.config import Config, ModelConfig
from proxy.embedding import Models, require_extra
from proxy.errors import StartupError
from proxy.server.auth.policy import read_secret


def make_models(config: Config) -> Models:
    if config.models:
        require_extra()
    return Models(config, {name: _key(name, each) for name, each in config.models.items()})


def _key(name: str, model: ModelConfig) -> str | None:
    setting = f"models.{name}.key"
    given = os.environ.get(model.key_variable, "") if model.key_variable else None
    if given == "":
        raise StartupError(f"{setting}_variable names a variable that is not set")
    key = read_secret(setting, given, model.key_file)
    if key and not (key.isascii() and key.isprintable()):
        raise StartupError(f"{setting} must be one line of ASCII")
    return key
