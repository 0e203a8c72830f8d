"""Real programs give on sim what they give on the CPU, and the checker has nothing to say about them."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchferry import sim


@pytest.fixture(autouse=True)
def _checked():
    torch.manual_seed(0)
    with sim.check():
        yield


def train(model, inputs, device, make_optimizer):
    model = copy.deepcopy(model).to(device)
    optimizer = make_optimizer(model.parameters())

    def step():
        optimizer.zero_grad()
        output = model(inputs.to(device))
        loss = (output[0] if isinstance(output, tuple) else output).sub(0.5).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return loss

    for _ in range(3):
        optimizer.step(step)
    return {name: value.cpu() for name, value in model.state_dict().items()}


def assert_trains_as_on_the_cpu(model, inputs, make_optimizer=lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)):
    torch.testing.assert_close(
        train(model, inputs, "sim:1", make_optimizer), train(model, inputs, "cpu", make_optimizer)
    )


def cnn():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 2)]
    return nn.Sequential(*layers, nn.GroupNorm(2, 4), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)


@pytest.mark.parametrize(
    ("make_model", "make_inputs"),
    [
        (cnn, lambda: torch.randn(4, 3, 8, 8)),
        (cnn, lambda: torch.randn(4, 3, 8, 8).contiguous(memory_format=torch.channels_last)),
        (lambda: nn.Sequential(nn.Embedding(10, 8), encoder()), lambda: torch.randint(10, (2, 5))),
        (lambda: nn.LSTM(4, 6, 2, bidirectional=True), lambda: torch.randn(5, 2, 4)),
        (lambda: nn.GRU(4, 6, 2), lambda: torch.randn(5, 2, 4)),
        (lambda: nn.GRUCell(4, 6, bias=False), lambda: torch.randn(2, 4)),
        (lambda: nn.RNN(4, 6), lambda: torch.randn(5, 2, 4)),
    ],
)
def test_a_model_trains_as_on_the_cpu(make_model, make_inputs):
    assert_trains_as_on_the_cpu(make_model(), make_inputs())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("Adam", "AdamW", "Adagrad", "RMSprop", "LBFGS")),
        ("AdamW", {"foreach": True}),
        ("AdamW", {"fused": True}),
    ],
)
def test_an_optimizer_steps_as_on_the_cpu(name, options):
    assert_trains_as_on_the_cpu(
        nn.Linear(4, 2), torch.randn(8, 4), lambda p: getattr(torch.optim, name)(p, 0.01, **options)
    )


def test_inference_with_packed_sequences_and_an_encoder():
    lstm, layer, inputs = nn.LSTM(8, 8), encoder().eval(), torch.randn(3, 2, 8)

    @torch.inference_mode()
    def run(device):
        packed = nn.utils.rnn.pack_padded_sequence(inputs.to(device), [2, 3], enforce_sorted=False)
        return layer(nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])[0]).cpu()

    expected = run("cpu")
    lstm.to("sim"), layer.to("sim")
    torch.testing.assert_close(run("sim"), expected)


def test_gpt2_generates_the_cpus_tokens():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 1, 4]])
    expected = model.generate(prompt, max_new_tokens=8, num_beams=2, pad_token_id=0)
    model.to("sim")
    assert torch.equal(model.generate(prompt.to("sim"), max_new_tokens=8, num_beams=2, pad_token_id=0).cpu(), expected)
    samples = []
    for _ in range(2):
        torch.manual_seed(1)
        samples.append(model.generate(prompt.to("sim"), max_new_tokens=8, do_sample=True, pad_token_id=0))
    assert torch.equal(*samples)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_follows_cudas_policies(dtype):
    model, inputs = nn.Sequential(cnn(), nn.Linear(2, 8), encoder()).to("sim"), torch.randn(4, 3, 8, 8, device="sim")
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("sim", init_scale=8)
    before = model[1].weight.clone()
    with torch.autocast("sim", dtype):
        features = model[0](inputs)
        loss = nn.functional.cross_entropy(model(inputs), torch.tensor([0, 1, 2, 3], device="sim"))
        widest = torch.addcmul(features, features, features.float())
        assert [x.dtype for x in (features, features.softmax(1), widest, loss)] == [dtype, *[torch.float32] * 3]
        assert features.long().sum().dtype == torch.int64
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert model[1].weight.isfinite().all()
    assert not torch.equal(model[1].weight, before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_dropout(reentrant):
    block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh()).to("sim:1")
    gradients = []
    for forward in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(2)
        x = torch.ones(4, 8, device="sim:1", requires_grad=True)
        forward(x).sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_backward_follows_the_streams_of_forward():
    weight, side, main = torch.ones(4, device="sim", requires_grad=True), torch.Stream(), torch.sim.current_stream()
    side.wait_stream(main)
    with side:
        hidden = weight * 3
    main.wait_stream(side)
    hidden.record_stream(main)
    hidden.square().sum().backward()
    assert weight.grad.tolist() == [18] * 4


def test_a_loader_with_workers_and_pinning():
    data = torch.arange(32.0).reshape(16, 2)
    loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=1, pin_memory=True)
    batches = [(batch.is_pinned(), batch.to("sim", non_blocking=True)) for batch in loader]
    assert all(is_pinned for is_pinned, _ in batches)
    assert torch.equal(torch.cat([batch for _, batch in batches]).cpu(), data)


def test_a_module_keeps_its_parameters_and_ties_when_it_moves():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    weight = model[1].weight = model[0].weight
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), weight.detach().clone()
    model.to("sim:1")(torch.ones(4, device="sim:1")).sum().backward()
    optimizer.step()
    assert model.cpu()[0].weight is weight and model[1].weight is weight
    torch.testing.assert_close(weight, before - weight.grad)
