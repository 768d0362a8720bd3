"""A model's own code runs only with consent, and pickled weights never."""

import json
import shutil

import pytest

from tabs.server.access import Access
from workbench.cli import main
from workbench.config.engine import EngineConfig
from workbench.config.train import TrainConfig
from workbench.data.render.vocabulary import load_vocabulary
from workbench.engines import load_engine
from workbench.errors import InputError
from workbench.models import model_code, model_folder

CODE = {
    "torch": """
from transformers import Qwen2Config, Qwen2ForCausalLM

class OwnConfig(Qwen2Config):
    model_type = "own"

class OwnModel(Qwen2ForCausalLM):
    config_class = OwnConfig
""",
    "mlx": "from mlx_lm.models.qwen2 import Model, ModelArgs",
    "tokenizer": """
from transformers import PreTrainedTokenizerFast

class OwnTokenizer(PreTrainedTokenizerFast):
    pass
""",
}
NAMING = {
    "torch": {"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}},
    "mlx": {"model_file": "own.py"},
}


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture
def folder(tiny_model, tmp_path, monkeypatch):
    for module in ("utils", "dynamic_module_utils"):  # where transformers copies code to
        monkeypatch.setattr(f"transformers.{module}.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    return shutil.copytree(tiny_model, tmp_path / "model")


def add_code(folder, kind):
    """Returns a file that exists once the code has run."""
    ran = folder.parent / "ran"
    (folder / "own.py").write_text(f"{CODE[kind]}\nopen({str(ran)!r}, 'w').close()\n")
    return ran


def test_own_code_needs_consent_to_those_very_files(folder, engine_name, monkeypatch, capsys):
    ran = add_code(folder, engine_name)
    change(folder / "config.json", model_type="own", **NAMING[engine_name])
    config = EngineConfig(model=folder, engine=engine_name, max_length=64)

    def refused(message):
        with pytest.raises(InputError, match=message):
            load_engine(config)
        return not ran.exists()

    assert refused("workbench trust")
    assert main(["trust", str(folder)]) == 0 and "own.py" in capsys.readouterr().out
    with monkeypatch.context() as shared:
        shared.setenv(model_code.FORBIDDEN, "1")
        assert refused("--allow-code")
    with pytest.raises(InputError, match="--allow-code"):
        Access(code=False).runnable(TrainConfig(model=folder))
    (folder / "added.py").touch()
    assert refused("workbench trust")
    (folder / "added.py").unlink()

    assert load_engine(config).linear_layers() and ran.exists()
    ran.unlink()
    assert main(["trust", str(folder), "--withdraw"]) == 0 and refused("workbench trust")


def test_a_tokenizers_own_code_needs_consent(folder):
    ran = add_code(folder, "tokenizer")
    change(folder / "config.json", model_type="own")
    names = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
    change(folder / "tokenizer_config.json", **names)
    with pytest.raises(InputError, match="workbench trust"):
        load_vocabulary(folder)
    assert not ran.exists()
    model_code.trust(str(folder))
    assert load_vocabulary(folder).stop_tokens and ran.exists()


def test_a_known_type_runs_on_the_librarys_code(folder, engine_name):
    ran = add_code(folder, "torch")
    change(folder / "config.json", **NAMING["torch"])
    assert load_engine(EngineConfig(model=folder, engine=engine_name, max_length=64)) and not ran.exists()


@pytest.mark.parametrize("naming", [{"auto_map": {"AutoConfig": "other/repo--own.Own"}}, {"model_file": "../own.py"}])
def test_consent_covers_no_code_elsewhere(folder, naming):
    add_code(folder, "mlx")
    change(folder / "config.json", **naming)
    with pytest.raises(InputError, match="not among its files"):
        model_code.trust(str(folder))


def test_no_file_leads_to_a_pickle_or_a_kernel(folder):
    def refusal():
        with pytest.raises(InputError) as refused:
            model_folder(str(folder))
        return str(refused.value)

    change(folder / "config.json", text_config={"attn_implementation": "owner/kernel"})
    assert "code from the Hub" in refusal()
    change(folder / "config.json", transformers_weights="adapter_model.bin")
    assert "may be pickled" in refusal()
    (folder / "adapter_model.bin").touch()
    assert "pickled adapter" in refusal()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled ones are never loaded" in refusal()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"weight": "pytorch_model.bin"}}')
    assert "pickled ones are never loaded" in refusal()
