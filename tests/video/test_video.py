import fractions
import json

import h5py
import numpy as np
import pytest
from helpers import TINY, flags
from safetensors.numpy import save_file

from caem_jax import CaemError, Grounder
from caem_jax.encoders.pretrained import Pretrained
from caem_jax.video.decode import FrameReader

av = pytest.importorskip("av", reason="needs the video extra")
sentencepiece = pytest.importorskip("sentencepiece", reason="needs the video extra")


def write_video(path, times, rotation=0, step=0.1):
    """Frame n appears at times[n]. Its left half is as bright as 20·n, and its right half is black."""
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=round(1 / step))
        stream.width, stream.height, stream.bit_rate = 64, 32, 10**6
        stream.set_display_rotation(rotation)
        for number, time in enumerate(times):
            picture = np.zeros((32, 64, 3), np.uint8)
            picture[:, :32] = 20 * number % 256
            frame = av.VideoFrame.from_ndarray(picture)
            frame.pts, frame.time_base = round(time / step), fractions.Fraction(1, round(1 / step))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A tiny SigLIP folder with random weights."""
    folder, random, width = tmp_path_factory.mktemp("siglip"), np.random.default_rng(0), 8
    in_layer = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj", "mlp.fc1", "mlp.fc2")
    layers = [f"{tower}_model.encoder.layers.{n}" for tower in ("vision", "text") for n in range(2)]
    dense = [f"{layer}.{name}" for layer in layers for name in in_layer]
    dense += [
        "text_model.head",
        *(f"vision_model.head.{name}" for name in ("attention.out_proj", "mlp.fc1", "mlp.fc2")),
    ]
    norms = [f"{layer}.layer_norm{n}" for layer in layers for n in (1, 2)]
    norms += ["text_model.final_layer_norm", "vision_model.post_layernorm", "vision_model.head.layernorm"]
    shapes = {f"{name}.weight": (width,) * (1 + (name in dense)) for name in dense + norms}
    shapes |= {f"{name}.bias": (width,) for name in (*dense, *norms, "vision_model.embeddings.patch_embedding")}
    shapes |= {
        "vision_model.embeddings.patch_embedding.weight": (width, 3, 4, 4),
        "vision_model.embeddings.position_embedding.weight": (4, width),
        "vision_model.head.probe": (1, 1, width),
        "vision_model.head.attention.in_proj_weight": (3 * width, width),
        "vision_model.head.attention.in_proj_bias": (3 * width,),
        "text_model.embeddings.token_embedding.weight": (40, width),
        "text_model.embeddings.position_embedding.weight": (8, width),
    }
    save_file(
        {name: random.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()},
        folder / "model.safetensors",
    )
    heads = {"num_attention_heads": 2}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "siglip", "vision_config": heads, "text_config": heads})
    )
    text = iter(["the quick brown fox jumps over a lazy dog"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=text, model_prefix=folder / "spiece", model_type="char", minloglevel=2
    )
    return folder


def test_frames_follow_their_times_at_a_variable_rate(tmp_path):
    reader = FrameReader(write_video(tmp_path / "a.mp4", [0, 0.1, 0.2, 0.3, 2.2, 3.0, 3.9]), rate=1, size=(64, 32))
    assert [round(frame[16, 8, 0] / 20) for frame in reader] == [3, 3, 4, 5]
    assert reader.duration == pytest.approx(4, abs=0.11)


def test_a_single_frame_gives_one_row(tmp_path):
    reader = FrameReader(write_video(tmp_path / "a.mkv", [0]), rate=1)
    assert len(list(reader)) == 1 and reader.duration == pytest.approx(0.1)


def test_rotation_is_undone(tmp_path):
    *_, frame = FrameReader(write_video(tmp_path / "a.mp4", np.arange(10) / 10, rotation=90), rate=10, height=64)
    assert frame.shape == (64, 32, 3) and frame[56, 16, 0] > 150 > frame[8, 16, 0]  # counterclockwise: left goes down


def test_extract_names_a_broken_file_goes_on_and_resumes(caem, encoder, write, tmp_path, monkeypatch):
    for name in "ac":
        write_video(tmp_path / "videos" / f"{name}.mp4", np.arange(30) / 10, rotation=90 * (name == "c"))
    write("videos/b.mp4", "not a video")
    command = ["extract", f"--videos={tmp_path / 'videos'}", f"--output={tmp_path / 'f.h5'}", f"--encoder={encoder}"]
    with monkeypatch.context() as patch:
        pictures = FrameReader.pictures

        def interrupted(self, *rest):
            if self.path.name == "c.mp4":
                raise KeyboardInterrupt
            return pictures(self, *rest)

        patch.setattr(FrameReader, "pictures", interrupted)
        caem(*command, status=130)
    output = caem(*command)
    assert "2 extracted, 0 already there, 1 broken" in output.out and "b.mp4 cannot be decoded" in output.err
    write_video(tmp_path / "videos" / "c.mp4", np.arange(50) / 10)
    assert "1 extracted, 1 already there" in caem(*command).out
    with h5py.File(tmp_path / "f.h5") as file:
        assert {name: (rows.shape, rows.attrs["duration"]) for name, rows in file.items()} == {
            "a": ((3, 8), pytest.approx(3)),
            "c": ((5, 8), pytest.approx(5)),
        }
    assert "another extractor" in caem(*command, "--fps=2", status=2).err


@pytest.mark.slow
def test_videos_and_a_csv_are_all_that_training_needs(caem, encoder, write, tmp_path):
    videos = [write_video(tmp_path / "videos" / f"{n}.mp4", np.arange(40 + n) / 10) for n in range(4)]
    caem("extract", f"--videos={videos[0].parent}", f"--output={tmp_path / 'f.h5'}", f"--encoder={encoder}")
    table = write("m.csv", "video,start,end,query\n" + "".join(f"{video.name},1,2,the fox\n" for video in videos))
    data = {
        "data.annotations": table,
        "data.features": tmp_path / "f.h5",
        "data.text_encoder": encoder,
        "train.epochs": 1,
    }
    caem("--config=custom:small", *flags(TINY | data), f"--workdir={tmp_path / 'run'}")
    command = ["predict", f"--model={tmp_path / 'run'}", "--query=a lazy dog", "--json"]
    from_video = caem(*command, f"--video={videos[2]}", f"--plot={tmp_path / 'p.png'}")
    assert from_video.out == caem(*command, f"--features={tmp_path / 'f.h5'}", "--video_id=2").out
    assert "no vector" not in from_video.err and (tmp_path / "p.png").exists()
    grounder = Grounder.load(tmp_path / "run")
    lazy, brown = grounder.ground_many(grounder.encode_file(videos[2]), ["lazy", "brown"])
    assert lazy != brown


def test_a_changed_encoder_is_refused(encoder):
    with pytest.raises(CaemError, match="has changed since training"):
        Pretrained(str(encoder), revision="another")
