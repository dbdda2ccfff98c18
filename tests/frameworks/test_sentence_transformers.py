import datasets
import peft
import pytest
import torch
import transformers
from ecosystem import jobs
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from frameworks.comparison import SETTINGS, Comparison, conversations


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentence_transformers")
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**jobs.SIZES, **no_dropout, num_attention_heads=2, initializer_range=0.2)
    torch.manual_seed(1)
    transformers.BertModel(config).save_pretrained(folder / "model")
    jobs.tokenizer().save_pretrained(folder / "model")
    columns = ("anchor", "positive", "negative")
    rows = datasets.Dataset.from_list([dict(zip(columns, row, strict=True)) for row in conversations()])

    def train(job, output, deepspeed):
        model = SentenceTransformer(str(folder / "model"), device="cpu")
        if job == "lora":
            torch.manual_seed(2)
            model.add_adapter(peft.LoraConfig(r=3, target_modules=["query", "value"]))
        arguments = SentenceTransformerTrainingArguments(str(output), deepspeed=deepspeed, **SETTINGS)
        loss = MultipleNegativesRankingLoss(model)
        SentenceTransformerTrainer(model=model, args=arguments, train_dataset=rows, loss=loss).train()

    return Comparison(train, folder)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("job", ["full", "lora"])
def test_training_gives_the_losses_and_weights_of_ddp(comparison, job, stage):
    comparison.assert_same_as_ddp(job, stage)
