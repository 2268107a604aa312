"""The tasks of distrain.hf, against transformers and peft on one row at a time."""

import numpy as np
import peft
import pyarrow as pa
import pytest
import torch
import transformers
from hfkit import END, WORDS, ids, project, save_model
from kit import series

import distrain
from distrain import hf
from distrain.data.arrow.batches import cut
from distrain.data.arrow.schemas import plain_schema

CAUSAL = {"use": "distrain.hf:CausalLM"}
RNG = np.random.default_rng(0)
ROWS = [RNG.integers(6, 14, length).tolist() for length in (5, 2, 9, 3, 1, 7, 4, 6)]
LABELS = [[-100] * (len(row) // 2) + row[len(row) // 2 :] for row in ROWS]


def batch_of(**columns):
    rows = pa.record_batch(columns)
    rows = rows.cast(plain_schema(rows.schema, "the rows"))
    return cut(rows, [len(rows)])[0]


def mean_loss(model, rows, labels, shift=1):
    """Over all learned tokens. Each row is run alone, so there is no padding to get wrong."""
    pairs = [(row, own, sum(label != -100 for label in own[shift:])) for row, own in zip(rows, labels, strict=True)]
    losses = [model(torch.tensor([row]), labels=torch.tensor([own])).loss * n for row, own, n in pairs if n]
    return sum(losses) / sum(n for *_, n in pairs)


def last_loss(run):
    return series(run, phase="valid")[-1][1]


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_step_is_that_of_each_document_alone_and_its_export_loads(tmp_path, kind, packed):
    data = {"pack": {"column": "input_ids", "length": 19}} if packed else {}  # two rows, and no document is cut
    job = project(tmp_path, kind, CAUSAL, data=data, epochs=1, batch_size=8, micro_batch_size=3)
    run = job.table(input_ids=ROWS, labels=LABELS).train()
    run.export(f"{tmp_path}/model/")

    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    mean_loss(expected, ROWS, LABELS).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(exported.state_dict(), expected.state_dict())
    assert last_loss(run) == pytest.approx(mean_loss(exported, ROWS, LABELS).item(), rel=1e-5)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("a b")["input_ids"] == ids("a b")


@pytest.mark.parametrize("kind", ["bloom", "lfm2"])  # the second masks its attention, and leaks through convolutions
def test_a_model_that_cannot_keep_documents_apart_is_refused_only_when_they_are_packed(tmp_path, kind):
    job = project(tmp_path, kind, CAUSAL, epochs=1).table(input_ids=ROWS)
    with pytest.raises(distrain.InputError, match=rf"base \({kind}\) cannot keep packed documents apart"):
        job.train("data.pack={column: input_ids, length: 19}", f"dir={tmp_path}/packed")
    run = job.train()
    assert last_loss(run) == pytest.approx(mean_loss(run.task().model, ROWS, ROWS).item(), rel=1e-5)


def test_only_learned_tokens_get_logits_and_a_tokenizers_padding_is_not_learned(tmp_path):
    task, widths = hf.CausalLM(save_model(tmp_path, "llama")), []
    task.model.lm_head.register_forward_hook(lambda module, given, logits: widths.append(logits.shape[1]))
    masks = [[0] * (9 - len(row)) + [1] * len(row) for row in ROWS]
    left_padded = batch_of(input_ids=[[END] * (9 - len(row)) + row for row in ROWS], attention_mask=masks)
    total, count = task.loss(left_padded, None)["loss"]
    assert widths == [count] == [sum(len(row) - 1 for row in ROWS)]
    torch.testing.assert_close(total / count, mean_loss(task.model, ROWS, ROWS))


def test_an_adapter_loads_in_peft_and_can_be_trained_further(tmp_path):
    job = project(tmp_path, "gpt2", CAUSAL | {"lora": {"r": 2}}).table(input_ids=ROWS, labels=LABELS)
    run = job.train()
    run.export(f"{tmp_path}/adapter/", "latest")
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert last_loss(run) == pytest.approx(mean_loss(exported, ROWS, LABELS).item(), rel=1e-5)
    assert last_loss(run) < series(run, phase="valid")[0][1] and not (tmp_path / "adapter/model.safetensors").exists()

    further = hf.CausalLM(tmp_path / "adapter")
    trained = {name: each for name, each in further.named_parameters() if each.requires_grad}
    torch.testing.assert_close(trained, {name: each for name, each in run.weights("latest").items() if "lora_" in name})


def test_a_sequence_to_sequence_model_learns_targets_of_uneven_lengths(tmp_path):
    data = {"map": {"use": "distrain.hf:tokenize", "model": "base", "text": "from", "target": "to", "prefix": "z "}}
    texts = {"from": ["a b c", "d", "e f", "a a a a"], "to": ["c", "d e f g", "f e", "b"]}
    run = project(tmp_path, "t5", {"use": "distrain.hf:Seq2Seq"}, data=data, micro_batch_size=3).table(**texts).train()
    run.export(f"{tmp_path}/model/", "latest")
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model")
    rows, labels = [ids(f"z {text}") for text in texts["from"]], list(map(ids, texts["to"]))
    assert last_loss(run) == pytest.approx(mean_loss(exported, rows, labels, shift=0).item(), rel=1e-5)

    found = run.task("latest", generate={"max_new_tokens": 3}).predict(batch_of(input_ids=rows), None)
    assert found["output_ids"] == [generated_alone(exported, row, 3, skip=1) for row in rows]


def generated_alone(model, row, tokens, skip):
    output = model.generate(torch.tensor([row]), max_new_tokens=tokens)[0, skip:].tolist()
    return output[: output.index(END)] if END in output else output


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_predictions_continue_each_prompt_as_if_it_were_alone(tmp_path, kind):
    task = hf.CausalLM(save_model(tmp_path, kind), generate={"max_new_tokens": 5}).eval()
    found = task.predict(batch_of(id=range(8), input_ids=ROWS, labels=LABELS), None)
    prompts = [row[: len(row) // 2] or row for row in ROWS]
    assert found["output_ids"] == [generated_alone(task.model, row, 5, skip=len(row)) for row in prompts]
    assert found["output"] == [
        " ".join(WORDS[token] for token in row if token > 5 or token == 1) for row in found["output_ids"]
    ]
    assert list(found) == ["id", "output", "output_ids"]
    ended = task.predict(batch_of(input_ids=[[*row, END] for row in prompts]), None)
    assert ended["output_ids"] == found["output_ids"]


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_classifiers_adapter_holds_its_new_head(tmp_path, kind):
    task = {"use": "distrain.hf:TextClassifier", "classes": ["no", "maybe", "yes"], "lora": {"r": 2}}
    data = {"map": {"use": "distrain.hf:tokenize", "model": "base", "label": "answer"}}
    texts, answers = ["a b c", "d", "e f", "a a a a"], ["yes", "no", "maybe", "yes"]
    run = project(tmp_path, kind, task, data=data).table(text=texts, answer=answers).train()
    run.export(f"{tmp_path}/adapter/", "latest")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    exported = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    logits = torch.cat([exported(torch.tensor([ids(text)])).logits for text in texts])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([2, 0, 1, 2]))
    assert last_loss(run) == pytest.approx(expected.item(), rel=1e-5)

    found = run.task("latest").predict(batch_of(input_ids=list(map(ids, texts))), None)
    torch.testing.assert_close(found["probabilities"], logits.softmax(1))
    assert found["prediction"] == [task["classes"][index] for index in logits.argmax(1)]


@pytest.mark.parametrize(
    ("arguments", "labels"),
    [({"classes": 1}, [0.5, -1.0]), ({"classes": 3, "multi_label": True}, [[1.0, 0.0, 1.0], [0.0, 0.0, 1.0]])],
)
def test_regression_and_several_labels_have_the_losses_of_transformers(tmp_path, arguments, labels):
    task, rows = hf.TextClassifier(save_model(tmp_path, "bert"), **arguments), ROWS[:2]
    alone = [task.model(torch.tensor([rows[i]]), labels=torch.tensor([labels[i]])).loss for i in range(2)]
    torch.testing.assert_close(task.loss(batch_of(input_ids=rows, labels=labels), None)["loss"], sum(alone) / 2)


def test_classes_that_are_named_by_numbers_are_not_taken_for_indices(tmp_path):
    task, batch = (
        hf.TextClassifier(save_model(tmp_path, "bert"), classes=[1, 2, 3]),
        batch_of(input_ids=[[7]], labels=[1]),
    )
    torch.testing.assert_close(task.loss(batch, None)["loss"], -task.predict(batch, None)["probabilities"][0, 0].log())


def test_mistakes_are_refused_with_their_remedy(tmp_path):
    gpt2, bert = save_model(tmp_path / "gpt2", "gpt2"), save_model(tmp_path / "bert", "bert")
    causal, classifier = hf.CausalLM(gpt2), hf.TextClassifier(bert, ["no", "yes"])
    mistakes = {
        "did you mean lora_alpha": lambda: hf.CausalLM(gpt2, lora={"alpha": 2, "r": 2}),
        "task.lora: .*nowhere": lambda: hf.CausalLM(gpt2, lora={"target_modules": ["nowhere"]}),
        "cannot load no/such/model": lambda: hf.CausalLM("no/such/model"),
        "see those after it": lambda: hf.CausalLM(bert),
        "AutoModelForSeq2SeqLM cannot load": lambda: hf.Seq2Seq(gpt2),
        "needs the column input_ids.*data.map": lambda: causal.loss(batch_of(text=["a"]), None),
        "as long as input_ids": lambda: causal.loss(batch_of(input_ids=[[7], [7, 8]], labels=[[7, 8], [7]]), None),
        "33 positions.*max_length": lambda: causal.loss(batch_of(input_ids=[[7] * 33]), None),
        "token 99.*own tokenizer": lambda: causal.loss(batch_of(input_ids=[[7, 99]]), None),
        "did you mean yes": lambda: classifier.loss(batch_of(input_ids=[[7]], labels=["yess"]), None),
        "a row has -1, and the classes are 0 to 1": lambda: classifier.loss(
            batch_of(input_ids=[[7]], label=[-1]), None
        ),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(distrain.InputError, match=message):
            mistake()
