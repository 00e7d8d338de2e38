"""`VLMGRPOTrainer`: TRL's GRPO loss on rollouts that are drawn, scored and trained a group at a time."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerControl

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.config.machine import default_attention
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import ConfigError
from vlm_grpo.evaluation import ValidationSet, validate
from vlm_grpo.families import load_family
from vlm_grpo.records import Group, ScoredGroup
from vlm_grpo.rewards.registry import resolve_rewards
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.rollout import metrics
from vlm_grpo.rollout.buffered import BufferedSource
from vlm_grpo.rollout.feed import PromptFeed
from vlm_grpo.rollout.source import Rollout, RolloutSource
from vlm_grpo.sampling.stream import Stream
from vlm_grpo.tools import Toolbox
from vlm_grpo.training.callbacks.facts import RunFacts
from vlm_grpo.training.callbacks.meter import StepMeter
from vlm_grpo.training.callbacks.reporting import add_reporting
from vlm_grpo.training.callbacks.stopping import StoppingCallback
from vlm_grpo.training.checkpoints.resuming import ResumingTrainer
from vlm_grpo.training.checkpoints.saving import overridden
from vlm_grpo.training.engines import EngineBuilder, training_sampling
from vlm_grpo.training.fitting import Fitting, refuse_what_cannot_fit
from vlm_grpo.training.float32_head import tied_float32_head
from vlm_grpo.training.preflight import preflight, warn_of_no_change, warn_of_rounding
from vlm_grpo.training.reward_models import as_functions
from vlm_grpo.training.sets import prompt_sampler, training_rows, validation_rows
from vlm_grpo.training.update.learner import Learner
from vlm_grpo.training.update.loss_inputs import LossInputs
from vlm_grpo.training.update.passes import Passes
from vlm_grpo.training.update.planner import Planner
from vlm_grpo.training.update.reference import Reference
from vlm_grpo.training.update.updates import Update
from vlm_grpo.training.validation import run_validation
from vlm_grpo.training.zero3.gathering import whole_model
from vlm_grpo.training.zero3.leaves import LeafModules


class VLMGRPOTrainer(ResumingTrainer):
    """`GRPOTrainer` for vision-language models, with the same arguments. Rewards may also be given by name."""

    args: VLMGRPOConfig
    control: TrainerControl
    _loss_inputs: LossInputs | None = None  # lasts one call of `_compute_loss`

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
    ) -> None:
        name = model if isinstance(model, str) else model.config.name_or_path
        args = args or VLMGRPOConfig(f"{name.split('/')[-1]}-GRPO")
        _check_arguments(args, rollout_func)
        self.toolbox = _toolbox(args, tools, environment_factory, rollout_func)
        reward_funcs, self._weights = self.toolbox.with_rewards(reward_funcs, args.reward_weights)
        reward_funcs = resolve_rewards(reward_funcs, self._weights)
        self.toolbox.warn_of_idle(reward_funcs)
        train_dataset = self.toolbox.rows(train_dataset, args.prompts_per_rollout, args.max_steps)
        self.run_flags: dict[str, Any] = {}  # those of the command line that `args` does not hold
        self.ranks = Ranks(args.ddp_timeout)
        self.examples = training_rows(train_dataset, args)
        self.validation_sets = validation_rows(eval_dataset, args)
        loading = args.model_init_kwargs
        if isinstance(model, str) and (attention := default_attention(args)):
            loading = {"attn_implementation": attention, **(loading or {})}
        preflight(args, (loading or {}).get("attn_implementation") if isinstance(model, str) else None)
        refuse_what_cannot_fit(model, args, self.ranks, peft_config, quantization_config, optimizers[0] is not None)
        sample = rollout_func and (lambda prompts: rollout_func(prompts, self))
        self._engines = EngineBuilder(args, self.ranks, self.toolbox, [train_dataset, eval_dataset], sample)
        self._engines.prepare(model, processing_class, peft_config, quantization_config)
        # The parent would start an engine of its own, builds a reference model only for `beta`, and looks at one row.
        beta = args.beta or args.kl_reward_coef
        with (
            overridden(args, use_vllm=False, beta=beta, model_init_kwargs=loading, reward_weights=self._weights),
            tied_float32_head(model, args, peft_config),
        ):
            first_row = Dataset.from_list([{"prompt": self.examples[0].prompt}])
            super().__init__(
                *(model, reward_funcs, args, first_row, eval_dataset, processing_class, reward_processing_classes),
                *(callbacks, optimizers, quantization_config, peft_config),
                rollout_func=rollout_func,
            )
        self.use_vllm, self.beta, self.train_dataset = args.use_vllm, args.beta, train_dataset
        self._assemble()

    # ---- one update

    def _make_update(self, model: Any, step: int) -> Tensor:
        if not self.updates:
            rollout = self.source.take(step)  # publishes the weights, then samples and scores
            rollout, self.updates = self.planner.plan(rollout)  # advantages, and the old and reference passes
            self._log_rollout(rollout)
        return self.learner.apply(model, self._next_update(step))

    def _next_update(self, step: int) -> Update:
        self.source.before_update(step, len(self.updates))  # the engine may start on a later rollout
        update = self.updates.popleft()
        self._record_largest(self.source.staleness((row.completion for rows in update.groups for row in rows), step))
        return update

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The whole update, at the last of the Trainer's accumulation steps: how many passes it takes varies."""
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        loss = self._make_update(model, self.state.global_step)
        self.stopping.skipped_in_a_row = self.learner.skipped_in_a_row
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            torch.cuda.empty_cache()
        return loss

    def _loss(self, model: Any, inputs: LossInputs) -> Tensor:
        with overridden(self, _loss_inputs=inputs, current_gradient_accumulation_steps=inputs.divisor):
            loss = self.compute_loss(model, inputs.tensors)
        if inputs.plain_aux_loss is not None:  # TRL has logged the weighted one
            self._metrics["train"]["aux_loss"][-1] = (
                self.accelerator.gather(inputs.plain_aux_loss.detach()).mean().item()
            )
        return loss

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Any, Any]:
        """TRL's loss asks for the log-probs that the learner has just computed. Any other caller gets stock's."""
        if (inputs := self._loss_inputs) is None:
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)
        return inputs.policy_logps, inputs.entropies, inputs.aux_loss

    # ---- the run

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None) -> Any:
        """`resume_from_checkpoint` is a folder, or "auto" (or True) for the newest whole one. None is the flag."""
        args = self.args
        with self.ranks.together():  # before an earlier run is overwritten
            if not isinstance(self.examples, Stream) and self.rollout_func is None:
                self.scorer.check_golds(self.examples)
        sampler = prompt_sampler(self.examples, args)
        feed = PromptFeed(self.examples, sampler, self.family, self.ranks, args.seed, args.dataloader_num_workers)
        self.source = self._build_source(feed)
        self.updates = deque()
        with closing(feed), closing(self.engine):
            return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval)

    def get_train_dataloader(self) -> DataLoader:
        """Empty batches that only count out the Trainer's steps. Which rows come next is up to the `RolloutSource`."""
        if isinstance(self.examples, Stream):
            ticks: Any = _EndlessTicks()
        else:
            rollouts = max(1, len(self.examples) // self.args.prompts_per_rollout)
            ticks = range(rollouts * self.args.steps_per_generation * self.args.num_iterations)
        return DataLoader(ticks, collate_fn=lambda _: {}, generator=torch.Generator())

    def num_examples(self, dataloader: DataLoader) -> int:
        return len(self.train_dataset)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        if eval_dataset is None or isinstance(eval_dataset, str):
            sets = [vset for vset in self.validation_sets if eval_dataset in (None, vset.name)]
        else:
            with overridden(self.args, eval_sampling=None):
                sets = validation_rows(eval_dataset, self.args)
        with ExitStack() as stack:
            stack.callback(self.model.train, self.model.training)
            self.model.eval()  # which is how TRL's `log` tells validation from training
            if self.is_in_train:
                self.source.settle()
            else:
                stack.callback(self.engine.close)
            results = run_validation(sets, self._validate, metric_key_prefix)
            with overridden(self, log_completions=False):
                self.log(results)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, results)
        return results

    def _validate(self, vset: ValidationSet) -> dict[str, float]:
        self.engine.publish(self.state.global_step)
        result = validate(
            vset,
            family=self.family,
            engine=self.engine,
            score=self._score,
            sampling=replace(self.sampling, with_support=False),
            ranks=self.ranks,
            seed=self.args.seed,
            batch_prompts=self.args.per_device_eval_batch_size,
            keep_samples=self.args.eval_samples_to_log,
            on_groups=lambda _: self.stopping.interrupt_validation(),
        )
        self._pending_extra_logs.clear()
        if self.ranks.is_main and result.samples:
            self.notify("on_validation_samples", name=vset.name or "validation", groups=result.samples)
        return result.metrics | metrics.rewards_own_metrics(self._pending_metrics, self.ranks)

    def _score(self, groups: Sequence[Group]) -> list[ScoredGroup]:
        hooks = {"trainer_state": self.state, "log_metric": self._log_metric, "log_extra": self._log_completion_extra}
        texts, convention = self.family.decode(groups), self.family.box_convention
        return self.scorer.score(groups, texts, convention, self.args.max_completion_length, **hooks)

    # ---- the parts

    def _assemble(self) -> None:
        args = self.args
        policy = self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model
        self.family = load_family(policy.config, self.processing_class, **self.args.prompt_limits)
        self.toolbox.attach(self.family, args.vllm_max_model_length if args.use_vllm else None)
        if self.args.freeze_vision_tower:
            for module in self.family.tower(policy):
                module.requires_grad_(False)
        self.passes = Passes(policy, self.family, self.args, self.ranks)
        self.meter = StepMeter(self.record, self.ranks, policy, self.args, lambda: self.engine.work())
        shared: dict[str, Any] = {"args": args, "ranks": self.ranks, "passes": self.passes, "meter": self.meter}
        self.planner = Planner(
            **shared,
            accelerator=self.accelerator,
            model=self.model,
            reference=Reference(self.ref_model, self.model, self.accelerator),
            has_other_terms=self._entropy_bonus_enabled or self.aux_loss_enabled,
        )
        self.learner = Learner(
            **shared,
            accelerator=self.accelerator,
            loss=self._loss,
            record=self.record,
            balances_experts=self.aux_loss_enabled,
        )
        funcs = as_functions(self.reward_funcs, self.reward_func_names, self.reward_processing_classes, args)
        self.scorer = Scorer(funcs, self._weights, args)
        self.sampling = training_sampling(args, self.family, self.eos_token_ids)
        around = partial(whole_model, self.model, self.accelerator)
        version = lambda: self.state.global_step  # noqa: E731
        self.engine = self._engines.build(self.model, self.family, around, self.passes.reuses_features, version)
        warn_of_rounding(self.model, args)
        warn_of_no_change(args)
        self.fitting = Fitting(
            args=args,
            ranks=self.ranks,
            passes=self.passes,
            accelerator=self.accelerator,
            family=self.family,
            examples=self.examples,
            model=self.model,
            wrapped_model=lambda: self.model_wrapped,
        )
        self.stopping = StoppingCallback(self.ranks)
        leaves = LeafModules(lambda: (self.model_wrapped, self.ref_model))
        for callback in (leaves, self.fitting, self.meter, self.stopping):
            self.add_callback(callback)
        add_reporting(self.callback_handler, self._run_facts)

    def _build_source(self, feed: PromptFeed) -> RolloutSource:
        args = self.args
        parts: dict[str, Any] = {
            "feed": feed,
            "engine": self.engine,
            "sampling": self.sampling,
            "score": self._score,
            "check": self.scorer.check_rewarded,
            "timed": self.meter.stage,
            "ranks": self.ranks,
            "prompts": args.prompts_per_rollout,
            "updates": args.updates_per_rollout * args.num_iterations,
            "dynamic_rounds": args.dynamic_sampling_rounds,
            "overlap_until": lambda: self.state.max_steps - 1 if args.overlap_rollouts else 0,
        }
        if args.max_staleness is None:
            return RolloutSource(**parts)
        return BufferedSource(**parts, max_staleness=args.max_staleness, last_step=lambda: self.state.max_steps)

    # ---- reporting

    def _run_facts(self) -> RunFacts:
        return RunFacts(
            examples=self.examples,
            family=self.family,
            validation_rows={vset.name: len(vset.examples) for vset in self.validation_sets},
            flags=self.run_flags,
            checkpoint=self.resumed_from,
            rewards=list(self.scorer.funcs),
            accuracy_reward=self.scorer.accuracy_name,
            tools=self.toolbox.names,
        )

    def record(self, values: dict[str, float]) -> None:
        """Add to the metrics of the next log line."""
        for name, value in values.items():
            self._metrics["train"][name].append(value)

    def _record_largest(self, values: dict[str, float]) -> None:
        """A log line is the mean of what was recorded since the last, so only the largest is kept."""
        for name, value in values.items():
            self._metrics["train"][name] = [max([value, *self._metrics["train"][name]])]

    def notify(self, event: str, **facts: Any) -> None:
        """Call the callbacks that have a method for one of our own events."""
        with self.ranks.together() if event == "on_rollouts" else nullcontext():
            for callback in self.callback_handler.callbacks:
                if handler := getattr(callback, event, None):
                    handler(self.args, self.state, self.control, **facts)

    def _log_rollout(self, rollout: Rollout) -> None:
        groups = rollout.groups
        figures, tokens = metrics.rollout_metrics(groups, self.ranks)
        self.record(figures | rollout.metrics | metrics.rewards_own_metrics(self._pending_metrics, self.ranks))
        self.state.num_input_tokens_seen += tokens
        self._metrics["train"]["num_tokens"] = [self.state.num_input_tokens_seen]
        if self.log_completions:
            metrics.fill_completions_table(
                self._logs, groups, self._pending_extra_logs, self.log_multimodal, self.ranks
            )
        self._pending_extra_logs.clear()
        self.notify("on_rollouts", groups=groups)


class _EndlessTicks(IterableDataset):
    def __iter__(self) -> Any:
        return iter(int, 1)


def _check_arguments(args: Any, rollout_func: Any) -> None:
    if not isinstance(args, VLMGRPOConfig):
        raise ConfigError(f"args is a {type(args).__name__}. Build a VLMGRPOConfig with the same keywords.")
    if rollout_func and args.overlap_rollouts:
        raise ConfigError("rollout_func runs on the ranks, so it cannot overlap with training. Drop overlap_rollouts.")
    if rollout_func and args.max_staleness is not None:
        raise ConfigError("rollout_func runs on the ranks, so it cannot run ahead of training. Drop max_staleness.")


def _toolbox(args: VLMGRPOConfig, tools: Any, environment_factory: Any, rollout_func: Any) -> Toolbox:
    toolbox = Toolbox.of(args, tools, environment_factory)
    if toolbox and rollout_func:
        raise ConfigError("rollout_func runs its own turns, so it cannot be given tools. Drop one of the two.")
    return toolbox
