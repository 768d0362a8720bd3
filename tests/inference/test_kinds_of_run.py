"""Chat loads what was trained, whatever the method, the bits and the positions."""

import numpy as np
import pytest

from tests.taught import exchange
from workbench.api import train
from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import make_pack
from workbench.engines.protocol import Sampling
from workbench.inference.session import Chat

ROW = exchange("What is the weather in that city?", "The weather is good.")


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dora", "rope_scaling": "yarn", "rope_factor": 4},
        {"bits": 4, "rope_scaling": "ntk", "rope_factor": 4},
        {"method": "full", "rope_scaling": "linear", "rope_factor": 4},
    ],
    ids=["dora-yarn", "4bit-ntk", "full-linear"],
)
def test_chat_has_the_model_of_training(tiny_model, engine_name, settings):
    common = {"engine": engine_name, "dtype": "float32"}
    run = train(model=tiny_model, examples=[ROW], validation=[ROW], steps=2, lr=0.003, **common, **settings)
    model = Chat(run, **common).model
    assert model.context == 4 * 8192

    (row,) = model.renderer.encoder.encode(model.renderer.lay_out(ROW["messages"])[0])
    tuned, base = (-model.engine.score(make_pack([Example((row,))]), one).logprobs.mean() for one in (False, True))
    assert (base, tuned) == pytest.approx((run.metrics()[0]["loss"], run.metrics()[-1]["val_loss"]), rel=1e-4)

    # Writing goes through the key-value cache, which must turn positions as scoring does.
    prompt = model.renderer.prompt(ROW["messages"][:1])
    reply = [sampled.token for sampled in model.engine.sample([prompt], Sampling(max_tokens=12))]
    written = TokenSequence(np.r_[prompt, reply], np.arange(len(prompt) + len(reply)) >= len(prompt))
    assert model.engine.score(make_pack([Example((written,))])).likeliest.all()
