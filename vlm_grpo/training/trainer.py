"""`VLMGRPOTrainer`: the Trainer's loop and callbacks around the step of `vlm_grpo.grpo`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from trl import GRPOTrainer

from vlm_grpo.checkpoints.digests import code_digest, code_setting
from vlm_grpo.checkpoints.progress import load_progress, save_progress
from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.config.machine import default_attention
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.distributed.zero3 import unsharded
from vlm_grpo.errors import ConfigError, VLMGRPOError
from vlm_grpo.families import load_family
from vlm_grpo.families.pretrained import refusing_missing_weights
from vlm_grpo.grpo import hooks
from vlm_grpo.grpo.advantages import ADVANTAGES, AdvantageFunc, Advantages
from vlm_grpo.grpo.feed import PromptFeed
from vlm_grpo.grpo.learner import Learner, Method
from vlm_grpo.grpo.loss import LOSSES, LossFunc
from vlm_grpo.grpo.objective import Objective
from vlm_grpo.grpo.passes import Passes
from vlm_grpo.grpo.rollouts import Rollout, RolloutQueue
from vlm_grpo.grpo.step import Step
from vlm_grpo.methods.perception import Perception
from vlm_grpo.records import Group, ScoredGroup
from vlm_grpo.rewards import Scorer
from vlm_grpo.runlog.facts import RunFacts
from vlm_grpo.sampling.stream import Stream
from vlm_grpo.tools import Toolbox
from vlm_grpo.training.base import ResumableTrainer
from vlm_grpo.training.callbacks.meter import StepMeter
from vlm_grpo.training.callbacks.stuck import PatienceCallback, StuckCallback
from vlm_grpo.training.defaults import choose_for_run, completed_adapter
from vlm_grpo.training.engines import EngineBuilder, training_sampling
from vlm_grpo.training.fitting import Fitting, refuse_what_cannot_fit
from vlm_grpo.training.frozen import given_teacher, load_teacher, note_reference
from vlm_grpo.training.overrides import refuse_idle_overrides
from vlm_grpo.training.preflight import preflight
from vlm_grpo.training.reward_models import as_function
from vlm_grpo.training.rollout_metrics import fill_completions_table, rewards_own_metrics, rollout_metrics
from vlm_grpo.training.tasks import Tasks
from vlm_grpo.training.validation import Validator
from vlm_grpo.training.weights import tied_float32_head

SHOWN_GROUPS = 4  # the most of a rollout that the run log and the trackers keep


class VLMGRPOTrainer(ResumableTrainer, GRPOTrainer):
    """`GRPOTrainer` for vision-language models. It takes the same arguments, and two hooks.

    Rewards and hooks may also be given by name, and `train_dataset` may be a list of `Task`s.
    """

    args: VLMGRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: VLMGRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        advantage_func: AdvantageFunc | str | None = None,
        loss_func: LossFunc | str | None = None,
        teacher_model: Any = None,
    ) -> None:
        refuse_idle_overrides(type(self), VLMGRPOTrainer)
        name = model if isinstance(model, str) else model.config.name_or_path
        args = args or VLMGRPOConfig(f"{name.split('/')[-1]}-GRPO")
        if not isinstance(args, VLMGRPOConfig):
            raise ConfigError(f"args is a {type(args).__name__}. Build a VLMGRPOConfig with the same keywords.")
        self.advantage_func = hooks.resolve(advantage_func or args.advantage_func, "advantage_func", ADVANTAGES)
        loss_func = loss_func or args.loss_func or LOSSES.get(args.loss_type, "grpo")
        self.loss_func = hooks.resolve(loss_func, "loss_func", LOSSES)
        self.ranks, self.toolbox = Ranks(args.ddp_timeout), Toolbox.of(args, tools, environment_factory)
        _check_rollout_func(rollout_func, args, self.toolbox)
        teacher_model = given_teacher(teacher_model, args)
        peft_config = completed_adapter(model, peft_config, args)
        saved = choose_for_run(model, peft_config, quantization_config, args, self.ranks)
        self.tasks = Tasks(train_dataset, reward_funcs, self.toolbox, args, has_teacher=teacher_model is not None)
        self.tasks.hold_out(eval_dataset, saved, self.ranks, by_default=rollout_func is None)
        loading = args.model_init_kwargs
        if isinstance(model, str) and (attention := default_attention(args)):
            loading = {"attn_implementation": attention, **(loading or {})}
        preflight(args, (loading or {}).get("attn_implementation") if isinstance(model, str) else None)
        refuse_what_cannot_fit(model, args, self.ranks, peft_config, quantization_config, optimizers[0] is not None)
        sample = rollout_func and (lambda prompts: rollout_func(prompts, self))
        engines = EngineBuilder(args, self.ranks, self.toolbox, self.tasks.datasets, sample)
        engines.prepare(model, processing_class, peft_config, quantization_config)

        # The parent loads the models. It would start an engine of its own, builds a reference only for `beta`, and
        # looks at one row.
        rewards = [func for own in self.tasks.all_rewards for func in own.funcs]
        first_row, beta = Dataset.from_list([{"prompt": self.tasks.rows[0].prompt}]), args.beta or args.kl_reward_coef
        with (
            patch.multiple(args, use_vllm=False, beta=beta, model_init_kwargs=loading, reward_weights=None),
            tied_float32_head(model, args, peft_config),
            refusing_missing_weights(),
        ):
            super().__init__(
                model,
                rewards or [lambda **_: None],  # it wants one
                args,
                train_dataset=first_row,
                eval_dataset=first_row if self.tasks.validation else None,
                processing_class=processing_class,
                reward_processing_classes=reward_processing_classes,
                callbacks=callbacks,
                optimizers=optimizers,
                quantization_config=quantization_config,
                peft_config=peft_config,
                rollout_func=rollout_func,
            )
        self.use_vllm, self.beta = args.use_vllm, args.beta
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._assemble(engines, teacher_model)

    def _assemble(self, engines: EngineBuilder, teacher_model: Any) -> None:
        args, ranks = self.args, self.ranks
        policy = self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model
        self.family = family = load_family(policy.config, self.processing_class, **args.prompt_limits)
        if self.rollout_func:  # it applies the chat template itself, with the flags as they were given
            family.template.thinking = family.template
        self.toolbox.attach(family, args.vllm_max_model_length if args.use_vllm else None)
        for module in family.tower(policy) if args.freeze_vision_tower else ():
            module.requires_grad_(False)
        loaded = zip(self.reward_funcs, self.reward_func_names, self.reward_processing_classes, strict=True)
        self.tasks.adopt_rewards([as_function(reward, name, tokenizer, args) for reward, name, tokenizer in loaded])
        self.meter = StepMeter(self.record, ranks, policy, args, lambda: self.engine.work())
        self.passes = Passes(policy, family, args, ranks, self.meter, self.accelerator.autocast, self.aux_loss_enabled)
        self.sampling = training_sampling(args, family, self.eos_token_ids)
        self.teacher = None if teacher_model is None else load_teacher(teacher_model, self.passes, self.accelerator)
        self.methods: list[Method] = [Perception(self.passes)] if args.perception_coef else []
        self.methods += [self.teacher] if self.teacher else []  # outermost, so that it sees no masked copy
        stuck = StuckCallback(ranks, self.advantage_func not in ADVANTAGES.values(), lambda e: self.stopping.fail(e))
        self._set_up_run(self.meter, *[stuck] * (self.loss_func in LOSSES.values() and not self.teacher))
        frozen_tower, version = self.passes.reuses_features, lambda: self.state.global_step
        self.engine = engines.build(self.model, family, self._whole_model, frozen_tower, version)
        self.validator = Validator(
            args=args,
            ranks=ranks,
            family=family,
            engine=self.engine,
            sampling=self.sampling,
            batch_prompts=args.per_device_eval_batch_size,
            sets={vset: rewards.scorer for vset, rewards in self.tasks.validation.items()},
            log_metric=self._log_metric,
            rewards_metrics=lambda: rewards_own_metrics(self._pending_metrics, ranks),
            ready=self._ready_to_validate,
            has_changed=lambda: bool(self.checkpoints.resume and self.checkpoints.resume.new_validation),
            stopping=self.stopping,
            notify=self.notify,
        )
        self.add_callback(self.validator)
        self.add_callback(PatienceCallback(args))
        self.fitting = Fitting(
            self.model, lambda: self.model_wrapped, self.passes, self.accelerator, self.engine.engine, self.tasks.rows
        )
        self.add_callback(self.fitting)

    def _build_step(self, feed: PromptFeed) -> Step:
        args, ranks, updates = self.args, self.ranks, self.args.updates_per_rollout * self.args.num_iterations
        rollouts = RolloutQueue(
            feed=feed,
            engine=self.engine,
            sampling=self.sampling,
            score=lambda groups: self.tasks.score(groups, self._score, self._log_completion_extra),
            meter=self.meter,
            ranks=ranks,
            prompts=args.prompts_per_rollout,
            updates=updates,
            last_step=lambda: self.state.max_steps,
            lead=int(args.overlap_rollouts) if args.max_staleness is None else args.max_staleness - (updates - 1),
            drains=args.max_staleness is None,
            dynamic_rounds=args.dynamic_sampling_rounds,
        )
        balancing = self.router_aux_loss_coef * self.aux_loss_enabled
        shared: dict[str, Any] = {"args": args, "ranks": ranks}
        loss = self.loss_func
        for method in self.methods:
            loss = wraps(self.loss_func)(partial(method.loss, loss))
        objective = Objective(**shared, func=loss, balancing_coef=balancing, entropy_coef=args.entropy_coef)
        parts = {"passes": self.passes, "meter": self.meter, "accelerator": self.accelerator, "record": self.record}
        return Step(
            **shared,
            rollouts=rollouts,
            advantages=Advantages(self.advantage_func, self.tasks.weights_of, **shared),
            learner=Learner(**shared | parts, objective=objective, methods=self.methods),
            old=partial(self.passes.note_old, self.model),
            reference=partial(note_reference, self.ref_model, self.model, self.passes),
            report=self._log_rollout,
            show=self._show_groups,
        )

    # ---- training

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None) -> Any:
        """`resume_from_checkpoint` is a folder, or "auto" (or True) for the newest whole one. None is the flag."""
        args, tasks = self.args, self.tasks
        with self.ranks.together():  # before an earlier run is overwritten
            if self.rollout_func is None:
                tasks.check_references(self.family.box_convention)
        feed = PromptFeed(tasks.rows, tasks.sampler(), self.family, self.ranks, args.seed, args.dataloader_num_workers)
        self.step = self._build_step(feed)
        with closing(feed), closing(self.engine):
            return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The whole update, at the last of the Trainer's accumulation steps: how many passes it takes varies."""
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        loss = self.step(model, self.state.global_step)
        self.stopping.skipped_in_a_row = self.step.learner.skipped_in_a_row
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            torch.cuda.empty_cache()
        return loss

    def get_train_dataloader(self) -> DataLoader:
        """Empty batches that only count out the Trainer's steps. Which rows come next is up to the sampler."""
        ticks: Any = _EndlessTicks()
        if not isinstance(self.tasks.rows, Stream):
            rollouts = max(1, len(self.tasks.rows) // self.args.prompts_per_rollout)
            ticks = range(rollouts * self.args.steps_per_generation * self.args.num_iterations)
        return DataLoader(ticks, collate_fn=lambda _: {}, generator=torch.Generator())

    def num_examples(self, dataloader: DataLoader) -> int:
        return len(self.tasks.rows)  # type: ignore[arg-type]  # the Trainer does not ask of a stream

    @contextmanager
    def _whole_model(self) -> Iterator[None]:
        with self.accelerator.autocast(), unsharded([self.model]):
            yield

    def _score(self, scorer: Scorer, groups: Sequence[Group], log_extra: Callable[..., None]) -> list[ScoredGroup]:
        given = {"trainer_state": self.state, "log_metric": self._log_metric, "log_extra": log_extra}
        texts, convention = self.family.decode(groups), self.family.box_convention
        return scorer.score(groups, texts, convention, self.args.max_completion_length, **given)

    # ---- validation

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        if eval_dataset is None or isinstance(eval_dataset, str):
            sets = {vset: own for vset, own in self.tasks.validation.items() if eval_dataset in (None, vset.name)}
        else:
            sets = self.tasks.validation_of(eval_dataset)
        scorers = {vset: rewards.scorer for vset, rewards in sets.items()}
        with self._ready_to_validate():
            results = self.validator.run(scorers, self.state, metric_key_prefix)
            with patch.multiple(self, log_completions=False):
                self.log(results)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, results)
        return results

    @contextmanager
    def _ready_to_validate(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.model.train, self.model.training)
            self.model.eval()  # which is how TRL's `log` tells validation from training
            if self.is_in_train or self.stopping.validating:
                self.step.rollouts.settle()
            else:
                stack.callback(self.engine.close)
            yield

    # ---- checkpoints

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with suppress(*[VLMGRPOError] * self.stopping.has_stopped):  # a resume samples the rows that failed again
            self.step.rollouts.settle()
        super()._save_checkpoint(model, trial)

    def _save_progress(self, folder: Path) -> None:
        save_progress(folder, self.step, self._moving_reference())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if (resume := self.checkpoints.resume) and (news := load_progress(resume, self.step, self._moving_reference())):
            self.checkpoints.tell(f"  {news}")

    def _moving_reference(self) -> list[Tensor]:
        weights = self.ref_model.parameters() if self.args.sync_ref_model else ()
        return [getattr(weight, "ds_tensor", weight).data for weight in weights]

    def _frozen_models(self) -> list[Any]:
        return [self.ref_model, self.teacher and self.teacher.model]

    # ---- reporting

    def _run_facts(self) -> RunFacts:
        rewards = dict(zip(self.reward_func_names, self.reward_funcs, strict=True))
        given = {
            "reward_funcs": list(rewards),
            "rollout_func": self.rollout_func,
            "the list of tools": self.toolbox.names,
        }
        given |= {code_setting(name): code_digest(function) for name, function in rewards.items()}
        for flag in ("advantage_func", "loss_func"):
            given[code_setting(flag, "hook")] = code_digest(getattr(self, flag)) or hooks.name_of(getattr(self, flag))
        return RunFacts(
            examples=self.tasks.rows,
            tasks=self.tasks.facts(),
            family=self.family,
            validation_sets={vset.name: vset.examples for vset in self.tasks.validation},
            flags=self.run_flags,
            given=given | self.tasks.settings(),
            checkpoint=self.checkpoints.resumed_from,
            tools=self.toolbox.names,
        )

    def record(self, values: dict[str, float]) -> None:
        """Add to the next log line, which has the mean of what was recorded since the last, and the largest lag."""
        for name, value in values.items():
            recorded = self._metrics["train"][name]
            recorded[:] = [max([value, *recorded])] if name == "rollout/version_lag" else [*recorded, value]

    def _log_rollout(self, rollout: Rollout) -> None:
        figures, tokens = rollout_metrics(rollout.groups, self.ranks)
        self.record(figures | rollout.metrics | rewards_own_metrics(self._pending_metrics, self.ranks))
        self.state.num_input_tokens_seen += tokens
        self._metrics["train"]["num_tokens"] = [self.state.num_input_tokens_seen]
        if self.log_completions:
            fill_completions_table(
                self._logs, rollout.groups, self._pending_extra_logs, self.log_multimodal, self.ranks
            )
        self._pending_extra_logs.clear()

    def _show_groups(self, groups: list[ScoredGroup]) -> None:
        if self.teacher:
            groups[:SHOWN_GROUPS] = map(self.teacher.with_disagreement, groups[:SHOWN_GROUPS])
        self.notify("on_rollouts", groups=groups)


class _EndlessTicks(IterableDataset):
    def __iter__(self) -> Iterator[int]:
        return iter(int, 1)


def _check_rollout_func(rollout_func: Any, args: VLMGRPOConfig, toolbox: Toolbox) -> None:
    if rollout_func and (args.overlap_rollouts or args.max_staleness is not None):
        raise ConfigError("rollout_func runs on the ranks, between updates. Drop overlap_rollouts and max_staleness.")
    if rollout_func and toolbox:
        raise ConfigError("rollout_func runs its own turns, so it cannot be given tools. Drop one of the two.")
