"""The families of models that have a tuned path, a file for each. `family.py` says what a family describes."""

from workbench.models import text_config
from workbench.models.families.deepseek_v3 import DeepseekV3
from workbench.models.families.family import Config, Family
from workbench.models.families.gemma2 import Gemma2
from workbench.models.families.gemma3 import Gemma3
from workbench.models.families.gemma4 import Gemma4, Gemma4Unified
from workbench.models.families.general import General
from workbench.models.families.glm4_moe_lite import Glm4MoeLite
from workbench.models.families.granite import Granite, Granite4
from workbench.models.families.lfm2 import Lfm2
from workbench.models.families.llama import Llama
from workbench.models.families.ministral3 import Ministral3
from workbench.models.families.mistral import Mistral
from workbench.models.families.phi3 import Phi3
from workbench.models.families.qwen2 import Qwen2
from workbench.models.families.qwen3 import Qwen3
from workbench.models.families.qwen3_5 import Qwen35, Qwen35Moe
from workbench.models.families.qwen3_moe import Qwen3Moe
from workbench.models.families.smollm3 import SmolLm3
from workbench.models.stored import StoredTensors

# A family joins this list once its test against transformers passes on both engines.
FAMILIES: list[type[Family]] = [
    DeepseekV3,
    Gemma2,
    Gemma3,
    Gemma4,
    Gemma4Unified,
    Glm4MoeLite,
    Granite,
    Granite4,
    Lfm2,
    Llama,
    Ministral3,
    Mistral,
    Phi3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen35,
    Qwen35Moe,
    SmolLm3,
]


def family_of(config: Config, tensors: StoredTensors | None = None) -> Family:
    """The family of the model with this config and, where they are known, these stored tensors."""
    model_type = text_config(config).get("model_type")
    found = next((family for family in FAMILIES if model_type in family.model_types), General)
    return found(config, tensors)
