import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import FIXTURES, read_json
from safetensors.numpy import load_file
from tiny_encoders import KINDS, picture, write_encoder

from caem_jax import CaemError
from caem_jax.encoders.extractor import Extractor
from caem_jax.encoders.loading import load_frame_encoder, load_text_encoder

pytest.importorskip("tokenizers", reason="needs the video extra")
RECORDED = read_json(FIXTURES / "encoders.json")


def assert_matches(model, sentences, recorded):
    encoder = load_text_encoder(model)
    tokens, mask, sentence = encoder.encode(sentences)
    assert mask.sum(axis=1).tolist() == recorded["lengths"] and not tokens[~mask].any()
    assert sentence.shape == (3, encoder.width) and tokens.shape == (*mask.shape, encoder.token_width)
    np.testing.assert_allclose(sentence[:, :6], recorded["sentence"], atol=1e-4)
    np.testing.assert_allclose(tokens[:, 1, :6], recorded["token"], atol=1e-4)
    assert sentences[2] in encoder.too_long(sentences) and sentences[0] not in encoder.too_long(sentences)
    if "picture" in recorded:
        frames = load_frame_encoder(model, dtype="float32")
        (row,) = frames.encode(frames.prepare(picture())[None])
        assert len(row) == frames.width == encoder.width
        np.testing.assert_allclose(row[:6], recorded["picture"], atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_tiny_towers_give_the_values_recorded_from_transformers(kind, tmp_path):
    assert_matches(str(write_encoder(tmp_path, kind)), RECORDED["tiny"]["sentences"], RECORDED["tiny"][kind])


@pytest.mark.slow
@pytest.mark.parametrize("model", [name for name in RECORDED["real"] if "/" in name])
def test_published_towers_give_the_values_recorded_from_transformers(model):
    try:
        load_text_encoder(model)
    except CaemError as error:
        if not str(error).startswith("Could not download"):
            raise
        pytest.skip(f"the hub cannot be reached: {error}")
    assert_matches(model, RECORDED["real"]["sentences"], RECORDED["real"][model])


@pytest.mark.parametrize("kind", ["clip", "bert"])
def test_a_sentence_does_not_depend_on_the_others(kind, tmp_path):
    folder = str(write_encoder(tmp_path, kind))
    sentences = ["the dog " * (9 - number) for number in range(9)] + ["", "caf\udce9"]
    together = load_text_encoder(folder).encode(sentences).sentence
    alone = np.concatenate([load_text_encoder(folder).sentence_vectors([sentence]) for sentence in sentences[-4:]])
    np.testing.assert_allclose(together[-4:], alone, atol=1e-5)
    assert load_text_encoder(folder).encode([]).sentence.shape == (0, together.shape[1])


def test_sentence_transformers_files_choose_the_pooling(write, tmp_path):
    write_encoder(tmp_path, "bert")
    write("1_Pooling/config.json", json.dumps({"pooling_mode_cls_token": True}))
    write("modules.json", json.dumps([{"type": "sentence_transformers.models.Normalize"}]))
    tokens, _, sentence = load_text_encoder(str(tmp_path)).encode(["a dog", "the fox"])
    np.testing.assert_allclose(sentence[0], tokens[0, 0] / np.linalg.norm(tokens[0, 0]), atol=1e-6)


def test_bfloat16_rows_point_the_same_way(tmp_path):
    exact, rounded = (
        load_frame_encoder(str(write_encoder(tmp_path, "clip")), dtype=d) for d in ("float32", "bfloat16")
    )
    a, b = (encoder.encode(encoder.prepare(picture())[None])[0] for encoder in (exact, rounded))
    assert b.dtype == np.float32 and (a != b).any() and a @ b / np.linalg.norm(a) / np.linalg.norm(b) > 0.999


def test_bfloat16_sentences_point_the_same_way(tmp_path):
    folder = str(write_encoder(tmp_path, "bert"))
    a, b = (load_text_encoder(folder, dtype=d).sentence_vectors(["a dog"])[0] for d in ("float32", "bfloat16"))
    assert (a != b).any() and a @ b / np.linalg.norm(a) / np.linalg.norm(b) > 0.999


def test_weights_in_pytorchs_format_are_read(tmp_path):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    weights = write_encoder(tmp_path, "clip") / "model.safetensors"
    torch.save({name: torch.tensor(x) for name, x in load_file(weights).items()}, tmp_path / "pytorch_model.bin")
    weights.unlink()
    assert_matches(str(tmp_path), RECORDED["tiny"]["sentences"], RECORDED["tiny"]["clip"])


def test_a_moved_folder_is_accepted_and_a_changed_one_is_not(tmp_path):
    pytest.importorskip("av", reason="needs the video extra")
    description = Extractor(str(write_encoder(tmp_path / "old", "siglip2"))).description
    new = str(shutil.move(tmp_path / "old", tmp_path / "new"))
    with pytest.raises(CaemError, match="wherever that is now"):
        Extractor.from_description(description)
    assert Extractor.from_description(description, new).description == description | {"model": new}
    assert load_text_encoder(new, description["revision"]).width == 8
    with pytest.raises(CaemError, match="has changed"):
        Extractor.from_description(description, str(write_encoder(tmp_path / "other", "siglip2", seed=1)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "cut", r"model.safetensors lacks weights .* damaged"),
        ("tokenizer.json", "{", "tokenizer.json is no tokenizer"),
        ("config.json", "{", "config.json is not JSON"),
        ("config.json", '{"model_type": "gpt2"}', "of the type gpt2"),
    ],
)
def test_a_bad_file_is_named(name, content, message, write, tmp_path):
    write_encoder(tmp_path, "clip")
    write(name, content)
    with pytest.raises(CaemError, match=message):
        load_text_encoder(str(tmp_path)).encode(["a dog"])


def test_a_text_model_cannot_encode_frames(tmp_path):
    with pytest.raises(CaemError, match="but not frames"):
        load_frame_encoder(str(write_encoder(tmp_path, "bert")))


def test_a_failed_download_says_how_to_give_a_folder(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(CaemError, match="hf download nobody/nothing --local-dir FOLDER"):
        load_text_encoder("nobody/nothing")


def test_a_download_is_announced_completed_and_then_needs_no_network(monkeypatch, caplog, tmp_path):
    published, snapshot = write_encoder(tmp_path / "published", "siglip2"), tmp_path / "commit"
    snapshot.mkdir()
    listing = SimpleNamespace(
        siblings=[SimpleNamespace(rfilename=file.name) for file in published.iterdir()],
        card_data=SimpleNamespace(license="mit"),
    )

    def download(model, name, revision):
        assert name == "config.json" or "Downloading some/model once: 1.5 GB, licence mit." in caplog.text
        return shutil.copy(published / name, snapshot)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: listing)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda _: SimpleNamespace(size=1.5e9))
    caplog.set_level("INFO", "caem_jax")
    assert load_text_encoder("some/model").description == {"model": "some/model", "revision": "commit"}
    (snapshot / "preprocessor_config.json").unlink()
    assert_matches("some/model", RECORDED["tiny"]["sentences"], RECORDED["tiny"]["siglip2"])
    monkeypatch.setattr("huggingface_hub.model_info", None)
    assert load_text_encoder("some/model").width == 8 and "cannot be reached" not in caplog.text
