"""The overlay under MONAI's own `run`, on every shape of config, against a stock training in one process."""

import json
from pathlib import Path

import pytest
import yaml

from tests.bundle.toy import HERE, JOIN, ON_GLOO, cases, finished, flat, multi_gpu, nested, overlaid, part, stock, write

pytestmark = pytest.mark.usefixtures("imported_before_forking")

BY_RANK = (
    "$monai.data.partition_dataset(@{}_cases, num_partitions=dist.get_world_size(), even_divisible={})[dist.get_rank()]"
)


def without(config, *keys):
    return {key: value for key, value in config.items() if not key.endswith(keys)}


def names(ranks, phase):
    return sorted(name for seen in ranks for name in seen[phase])


def each(numbers, times=1):
    return sorted(case["name"] for case in cases(numbers) * times)


@pytest.fixture(scope="module")
def reference(tmp_path_factory, imported_before_forking):
    folder = tmp_path_factory.mktemp("reference")
    return finished(stock(1, write(folder, nested(folder))))[0]


SHAPES = {
    "zoo": lambda base: [base, multi_gpu()],
    "no multi-GPU config": lambda base: [base],
    "flat": lambda base: [flat(base), flat(multi_gpu())],
    "flat, no multi-GPU config, no initialize": lambda base: [without(flat(base), "initialize")],
    "training section, device from the global rank": lambda base: [
        without(base, "initialize", "run"),
        without(multi_gpu(), "initialize", "finalize")
        | {
            "device": "$torch.device(f'cuda:{dist.get_rank()}')",
            "training": [*JOIN, "$@train#trainer.run()", "$dist.destroy_process_group()"],
        },
    ],
    "a saver that only rank 0 builds": lambda base: [
        base,
        multi_gpu()
        | {
            "validate#evaluator#val_handlers": [
                part(
                    "CheckpointSaver",
                    _disabled_="$dist.get_rank() > 0",
                    save_dir="@output_dir",
                    save_dict={"net": "@network"},
                    save_final=True,
                )
            ]
        },
    ],
    "joins in its first statement": lambda base: [
        base | {"initialize": ["$torch.distributed.init_process_group('nccl')"]}
    ],
    "partitions, and pads validation": lambda base: [
        base,
        without(multi_gpu(), "sampler")
        | {
            "train#dataset#data": BY_RANK.format("train", True),
            "validate#dataset#data": BY_RANK.format("validate", True),
        },
    ],
    "pads validation by its sampler": lambda base: [
        base,
        multi_gpu()
        | {"validate#dataloader#sampler": part("torch.utils.data.DistributedSampler", dataset="@validate#dataset")},
    ],
    "no key named network": lambda base: [
        json.loads(json.dumps(config).replace('@network"', '@net"').replace("@network.", "@net."))
        | {"net": config["network"], "network": None}
        for config in (base, multi_gpu())
    ],
    "expressions": lambda base: [
        base,
        {
            "+imports": ["$from torch.nn.parallel import DistributedDataParallel as DDP"],
            "network": "$DDP(@network_def.to(torch.device('cuda')), find_unused_parameters=True)",
            "train#dataloader": "$monai.data.DataLoader(@train#dataset, batch_size=6)",
        },
    ],
    "batch sampler and thread loader": lambda base: [
        base,
        {
            "train#dataloader": part(
                "ThreadDataLoader", dataset="@train#dataset", batch_sampler=[[0, 1, 2], [3, 4, 5]]
            ),
            "validate#dataloader": part("DataLoader", dataset="@validate#dataset", batch_sampler=[[0, 1], [2]]),
            "validate#evaluator#epoch_length": 2,
        },
    ],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_two_workers_train_as_one_does(tmp_path, reference, shape):
    configs = SHAPES[shape](nested(tmp_path))
    ranks = finished(overlaid(2, write(tmp_path, *configs), run_id="training" if "training" in configs[-1] else None))
    assert names(ranks, "train") == each(range(6), times=3)
    assert names(ranks, "validate") == each(range(10, 13), times=3)
    assert ranks[0]["weights"] == ranks[1]["weights"] == pytest.approx(reference["weights"], abs=1e-6)
    assert ranks[0]["error"] == pytest.approx(reference["error"])
    assert ranks[0]["network"] == "AutoDDP"
    assert "ResilienceHandler" in ranks[0]["handlers"] & ranks[1]["handlers"]
    assert "StatsHandler" in ranks[0]["handlers"] - ranks[1]["handlers"]


def test_without_a_launcher_it_trains_as_stock_does(tmp_path, reference):
    (seen,) = finished(overlaid(1, write(tmp_path, nested(tmp_path))))
    assert seen["weights"] == pytest.approx(reference["weights"])
    assert seen["network"] == "Net"


@pytest.mark.parametrize(
    "second",
    [
        {},
        multi_gpu() | {"train#dataloader#sampler#even_divisible": False},
        without(multi_gpu(), "train#dataloader#sampler") | {"train#dataset#data": BY_RANK.format("train", False)},
    ],
    ids=["undivided", "uneven sampler", "uneven partition"],
)
def test_training_shards_are_equal_and_a_worker_may_lack_a_validation_case(tmp_path, second):
    overrides = {"train_cases": cases(range(4)), "validate_cases": cases([10]), "train#dataloader#batch_size": 1}
    ranks = finished(overlaid(3, write(tmp_path, nested(tmp_path), second), epochs=1, **overrides))
    assert [len(seen["train"]) for seen in ranks] == [2, 2, 2]
    assert set(names(ranks, "train")) == set(each(range(4)))
    assert names(ranks, "validate") == ["case10"]
    assert ranks[0]["weights"] == ranks[1]["weights"] == ranks[2]["weights"]


def test_a_bundles_own_sampler_and_unseeded_split_are_kept(tmp_path):
    second = {
        "+imports": ["$import random"],
        "initialize": [],
        "shuffled": f"$random.sample({cases(range(20))}, 20)",
        "train_cases": "$@shuffled[:12]",
        "validate_cases": "$@shuffled[12:]",
        "train#dataloader#shuffle": False,
        "train#dataloader#sampler": part("torch.utils.data.SubsetRandomSampler", indices=list(range(10))),
    }
    ranks = finished(overlaid(2, write(tmp_path, nested(tmp_path), second), epochs=2))
    trained, validated = set(names(ranks, "train")), set(names(ranks, "validate"))
    assert (len(trained), len(validated), len(names(ranks, "train"))) == (10, 8, 20)
    assert not trained & validated
    assert ranks[0]["train"][:5] != ranks[0]["train"][5:]


def test_both_networks_of_a_gan_are_averaged_though_its_losses_hold_the_bare_ones(tmp_path):
    second = {
        "critic": part(f"{HERE}.Net"),
        "train#handlers": [part(f"{HERE}.Probe")],
        "train#trainer": part(
            "GanTrainer",
            device="@device",
            max_epochs=2,
            train_data_loader="@train#dataloader",
            g_network="@network",
            g_optimizer="@optimizer",
            g_loss_function="$lambda fake: @critic(fake).square().mean()",
            d_network="@critic",
            d_optimizer=part("torch.optim.SGD", params="$@critic.parameters()", lr=0.1),
            d_loss_function="$lambda fake, real: @critic(real[0]).mean() - @critic(fake.detach()).square().mean()",
            latent_shape=1,
            decollate=False,
            train_handlers="@train#handlers",
        ),
    }
    first, second = finished(overlaid(2, write(tmp_path, nested(tmp_path), second)))
    assert first["weights"] == second["weights"]
    assert len(first["weights"]) == 4 and 0.5 not in first["weights"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train#trainer#_target_": f"{HERE}.Bypassing"}, "without calling it as a whole"),
        ({"optimizer#params": "$[*@network.parameters(), torch.nn.Parameter(torch.ones(1))]"}, "in no network"),
        ({"train#dataset#_target_": "IterableDataset", "train#dataloader#shuffle": False}, "is a stream"),
        ({"train_cases": [], "train#dataloader#shuffle": False}, "training loader is empty"),
        ({"train": {}}, "no key 'train#trainer'"),
        ({"ddp_ext#mode": "find-unusde"}, "Did you mean 'find_unused'"),
    ],
)
def test_what_would_train_wrongly_fails_on_every_rank(tmp_path, overrides, message):
    for seen in overlaid(2, write(tmp_path, nested(tmp_path)), **overrides):
        assert message in seen["failure"]


def test_a_stop_for_nan_is_not_a_finished_training(tmp_path):
    second = {
        "+imports": ["$import ignite"],
        "train#trainer#loss_function": "$lambda pred, label: pred.sum() + float('inf')",
        "run": [
            "$@train#trainer.on(ignite.engine.Events.ITERATION_COMPLETED)(ignite.handlers.TerminateOnNan())",
            "$@train#trainer.run()",
        ],
    }
    files = write(tmp_path, nested(tmp_path), second)
    assert finished(stock(1, files))[0]["epochs"] == [1]
    assert "Non-finite loss" in overlaid(1, files)[0]["failure"]


def test_an_unseeded_split_is_drawn_the_same_way_when_it_is_resumed(tmp_path):
    split = {"initialize": JOIN, "imports": ["$import os", "$import random"], "all": cases(range(40))}
    files = write(tmp_path, nested(tmp_path), multi_gpu() | split | {"train_cases": "$random.sample(@all, 6)"})
    (tmp_path / "kill").touch()
    first = overlaid(2, files)[0]
    resumed = finished(overlaid(2, files))
    assert resumed[0]["epochs"][0] == 2 and set(first["train"]) <= set(names(resumed, "train"))
    assert len(set(names(resumed, "train"))) == 6


def test_validation_on_rank_0_alone_has_every_case(tmp_path):
    alone = {"train#handlers#1#_disabled_": "$dist.get_rank() > 0", "validate#evaluator#key_val_metric": None}
    config = without(multi_gpu(), "validate#dataloader#sampler") | alone
    ranks = finished(overlaid(2, write(tmp_path, nested(tmp_path), config)))
    assert [sorted(seen["validate"]) for seen in ranks] == [each(range(10, 13), 3), []]


def test_an_adversarial_trainer_is_averaged_and_resumed_exactly(tmp_path):
    def config(folder):
        trainer = part("AdversarialTrainer", device="@device", max_epochs=3, train_data_loader="@train#dataloader")
        for side in "gd":
            trainer |= {f"{side}_network": f"@{side}", f"{side}_optimizer": f"$torch.optim.Adam(@{side}.parameters())"}
        trainer |= {"g_loss_function": "$lambda fake: fake.mean()", "recon_loss_function": "$torch.nn.L1Loss()"}
        trainer |= {"d_loss_function": "$lambda real, fake: (fake - real).square().mean()", "decollate": False}
        own = {"g": part(f"{HERE}.Net"), "d": part(f"{HERE}.Net"), "train#dataloader#batch_size": 2}
        return write(
            folder, nested(folder), own | {"train#trainer": trainer | {"train_handlers": ["@train#handlers#0"]}}
        )

    whole = finished(overlaid(2, config(tmp_path / "whole")))
    files = config(tmp_path)
    (tmp_path / "kill").touch()
    assert overlaid(2, files)[1] is None
    resumed = finished(overlaid(2, files))
    assert resumed[0]["epochs"][0] == 2 and len(whole[0]["weights"]) == 4 and 0.5 not in whole[0]["weights"][:3]
    assert resumed[0]["weights"] == resumed[1]["weights"] == whole[0]["weights"]


def test_unused_parameters_stop_the_stock_stack_only(tmp_path):
    files = write(tmp_path, nested(tmp_path), multi_gpu())
    assert "Expected to have finished reduction" in stock(2, files, unused=True, **ON_GLOO)[0]["failure"]
    # Overrides that made the stock stack run do no harm.
    ranks = finished(overlaid(2, files, unused=True, **ON_GLOO))
    assert list(ranks[0]["decision"].unused) == ["spare.weight", "spare.bias"]
    assert "failure" in overlaid(2, files, unused=True, **{"ddp_ext#mode": "default"})[0]


def test_a_killed_worker_costs_the_stock_stack_all_epochs_and_ours_none(tmp_path):
    files = write(tmp_path, nested(tmp_path), multi_gpu())
    whole = finished(overlaid(2, files))
    for run, epochs in ((stock, [1, 2, 3]), (overlaid, [2, 3])):
        (tmp_path / "kill").touch()
        survivor, killed = run(2, files, **ON_GLOO)
        assert killed is None and "failure" in survivor
        again = finished(run(2, files, **ON_GLOO))
        assert again[0]["epochs"] == again[1]["epochs"] == epochs
    assert again[0]["weights"] == whole[0]["weights"]


@pytest.mark.parametrize("change", ["nothing", "workers", "override", "config", "script", "case", "never"])
def test_only_the_same_training_is_resumed(tmp_path, change):
    config, image, script = nested(tmp_path), tmp_path / "image.nii", tmp_path / "scripts" / "loss.py"
    script.parent.mkdir()
    script.write_text("")
    image.write_text("one")
    config["train_cases"] = [{**case, "file": str(image)} for case in config["train_cases"]]
    (tmp_path / "kill").touch()
    assert overlaid(2, write(tmp_path, config))[1] is None
    if change == "config":
        config["train"]["trainer"]["loss_function"] = part("torch.nn.L1Loss")
    elif change in ("script", "case"):
        (script if change == "script" else image).write_text("another = 1")
    overrides = {"override": {"train#trainer#loss_function#reduction": "sum"}, "never": {"ddp_ext#resume": "never"}}
    ranks = finished(overlaid(3 if change == "workers" else 2, write(tmp_path, config), **overrides.get(change, {})))
    assert ranks[0]["epochs"] == ([2, 3] if change in ("nothing", "workers") else [1, 2, 3])


@pytest.mark.parametrize("suffix", ["json", "yaml"])
def test_each_part_can_be_named_alone(tmp_path, suffix):
    config, store = nested(tmp_path), f"sqlite:///{tmp_path}/mlflow.db"
    config["initialize"] = ["$torch.distributed.init_process_group('gloo')"]
    config["device"] = part("monai_ddp_ext.worker_device")
    config["network"] = part("monai_ddp_ext.AutoDDP", module="$@network_def.to(@device)")
    config["train"]["handlers"] += [
        part("monai_ddp_ext.handlers.StoreRepairHandler", tracking_uri=store),
        part("monai_ddp_ext.handlers.ResilienceHandler", state_dir="$@bundle_root + '/mine'"),
        part(
            "monai_ddp_ext.handlers.MLFlowHandler", tracking_uri=store, _disabled_=suffix == "yaml", iteration_log=False
        ),
    ]
    path = Path(tmp_path, f"train.{suffix}")
    path.write_text((json.dumps if suffix == "json" else yaml.safe_dump)(config))
    ranks = finished(stock(2, [str(path)], unused=True))
    assert {"StoreRepairHandler", "ResilienceHandler"} <= ranks[1]["handlers"]
    assert json.loads((tmp_path / "mine" / "training.json").read_text())["status"] == "completed"
    assert (tmp_path / "mlflow.db").exists() == (suffix == "json")
