"""A chat or a raw prompt, with its options, into a task for the engine."""

from array import array
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from capyflash.engine.request import Thinking
from capyflash.errors import RequestError
from capyflash.frontend.calls.markup import CLOSE_TAG, OPEN_TAG
from capyflash.frontend.chat import Chat, Message, Tool
from capyflash.frontend.content import Part
from capyflash.frontend.fields import invalid, quoted, well_formed
from capyflash.frontend.files import TextFiles
from capyflash.frontend.media.clip import PADS, Clip, expand_pads, place_pictures
from capyflash.frontend.media.loader import MediaLoader
from capyflash.frontend.options import Options, Policy
from capyflash.frontend.presets import choose_sampling, model_defaults
from capyflash.frontend.reply import ANSWER_GAP, END_THINK, THINK, ReplyRules
from capyflash.frontend.schema.arguments import read_signature
from capyflash.frontend.task import Task
from capyflash.frontend.template import Template
from capyflash.frontend.token_filter import TokenLists, token_bits
from capyflash.frontend.tokenizer import NoTokenizer, Tokenizer
from capyflash.runtime.sampling import Sampling

if TYPE_CHECKING:
    from capyflash.frontend.constraint import GrammarCompiler, GrammarConstraint
    from capyflash.frontend.grammar import Grammar

Prompt = Chat | str | list[int]
"""A string is markup, and like ids it goes to the model with no template."""

MAX_PROMPT_BYTES = 4 * 2**20
"""This bounds the tokenizer's memory, and leaves 16 bytes for each token of the longest context."""

_WRAP_UP = (
    "\n\nConsidering the limited time by the user, I have to give the solution based on the "
    "thinking directly now."
)
_CLOSE_THINKING = f"\n{END_THINK}{ANSWER_GAP}"
_BANNED = -1e4


class Frontend:
    """Everything about one model that is text or media. Safe to use from several threads."""

    def __init__(
        self,
        files: TextFiles,
        policy: Policy,
        grammar_deadline: Callable[[], AbstractContextManager[None]] = nullcontext,
        media_deadline: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._grammar_deadline = grammar_deadline
        self._media_deadline = media_deadline
        self._media = MediaLoader(policy)
        self.files = files
        self.policy = policy
        self.tokenizer = (
            Tokenizer(files.tokenizer, files.tokenizer_config, files.split_pattern())
            if files.tokenizer
            else NoTokenizer(files.model_config["vocab_size"])
        )
        named = files.named_tokens()
        self._template = Template(files.template, self.tokenizer, named) if files.template else None
        controls = self.tokenizer.controls
        # Qwen's config.json names only the end of a document, not the end of a turn.
        spelled = {controls[t] for t in (named.get("eos_token"), "<|im_end|>") if t in controls}
        ends = files.end_token_ids() | spelled
        self.end_tokens = frozenset(token for token in ends if token < self.tokenizer.count)
        self.can_call_tools = OPEN_TAG in controls and CLOSE_TAG in controls
        self.can_constrain = bool(files.tokenizer and self.end_tokens)
        self._model_defaults = model_defaults(files)
        self._compiler: GrammarCompiler | None = None

    def prepare(self, prompt: Prompt, options: Options) -> Task:
        has_own_budget = options.thinking_budget is not None
        options = options.over(self.policy.defaults)
        if not has_own_budget:
            options = self._with_budget_that_fits(options)
        self.check_ids("logit_bias", options.logit_bias)
        self.check_ids("stop_token_ids", options.stop_token_ids)
        self.check_ids("allowed_token_ids", options.allowed_token_ids or ())
        if isinstance(prompt, Chat):
            return self._prepare_chat(prompt, options)
        if isinstance(prompt, str):
            prompt = self.tokenizer.start + self.encode(well_formed(prompt))
        self.check_ids("prompt", prompt, "invalid_prompt")
        task = self._plain_task(array("I", prompt), options, self._sampling(options, False))
        return replace(task, grammar=self._grammar([], options, thinking=False))

    def render(self, chat: Chat, options: Options) -> tuple[str, list[Clip]]:
        """The prompt as markup, and the images and videos that its pads stand for."""
        visuals = chat.visuals() if self.policy.vision else []
        if visuals and not all(pad in self.tokenizer.controls for pad in PADS.values()):
            problem = "cannot be shown to this model, which reads only text"
            raise invalid(visuals[0].param, problem, "invalid_media")
        markup = self._run_template(chat, options)
        self.check_size([markup])
        if not visuals:
            return markup, []
        with self._media_deadline():
            clips = self._media.load(visuals)
        return expand_pads(markup, clips), clips

    def _run_template(self, chat: Chat, options: Options) -> str:
        if self._template is None:
            cure = "give one with --chat-template, or the prompt as token ids"
            raise RequestError(f"the model has no chat template; {cure}", "invalid_prompt")
        self.check_size(part for m in chat.messages for part in m.parts if isinstance(part, str))
        options = options.over(self.policy.defaults)
        thinking = options.thinking
        if chat.continues:
            chat = replace(chat, messages=[*chat.messages[:-1], _split_thinking(chat.messages[-1])])
            if not chat.messages[-1].reasoning:
                thinking = False  # An answer that has begun can no longer be thought about.
        effort: str | None = options.reasoning_effort if thinking else None
        if effort is not None:
            effort = self._template.nearest_effort(self.policy.effort_map.get(effort, effort))
        chosen = {
            "enable_thinking": thinking,
            "reasoning_effort": effort,
            "preserve_thinking": options.preserve_thinking,
        }
        variables = {name: value for name, value in chosen.items() if value is not None}
        return self._template.render(
            chat, options.template_variables | variables, self.policy.vision
        )

    def default_sampling(self) -> Sampling:
        """What a request that chooses nothing gets."""
        defaults = Options().over(self.policy.defaults)
        greeting = Chat([Message("user", ["Hello"])])
        markup = self._run_template(greeting, defaults) if self._template else ""
        return self._sampling(defaults, self._opens_reasoning(markup))

    def encode(self, markup: str) -> list[int]:
        self.check_size([markup])
        return self.tokenizer.encode_markup(markup)

    def check_ids(self, param: str, ids: Collection[int], code: str = "invalid_request") -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.tokenizer.count:
            raise invalid(param, f"must hold token ids from 0 to {self.tokenizer.count - 1}", code)

    def constraint(self, task: Task) -> "GrammarConstraint | None":
        """Compiles the task's grammar, if it has one, without holding the interpreter lock."""
        return self.grammar_compiler().compile(task.grammar) if task.grammar else None

    def grammar_compiler(self) -> "GrammarCompiler":
        if self._compiler is None:
            from capyflash.frontend.constraint import GrammarCompiler

            if not (self.files.tokenizer and self.can_constrain):
                raise RequestError("structured output needs a tokenizer and an end token")
            self._compiler = GrammarCompiler(self.files.tokenizer, self.tokenizer, self.end_tokens)
        return self._compiler

    def _prepare_chat(self, chat: Chat, options: Options) -> Task:
        markup, clips = self.render(chat, options)
        thinking = self._opens_reasoning(markup)
        tools = self._callable_tools(chat.tools, options)
        grammar = self._grammar(tools, options, thinking, "" if thinking else _prefill(chat))
        rules = self._plain_rules(options)
        if not options.raw_output:
            rules = replace(rules, split_reasoning=True, starts_in_reasoning=thinking)
            if tools:
                forced = options.tool_choice == "required"
                rules = replace(
                    rules,
                    tools={
                        t.name: read_signature(t.parameters, forced or t.strict) for t in chat.tools
                    },
                    single_call=not options.parallel_tool_calls,
                    repair_calls=grammar is None,  # A repaired call would have escaped the grammar.
                )
        bans_calls = bool(chat.tools) and self.can_call_tools and not tools
        start = array("I", self.tokenizer.start * chat.adds_start)
        prompt = start + self.tokenizer.encode_prompt(markup)
        return replace(
            self._plain_task(prompt, options, self._sampling(options, thinking, bans_calls)),
            pictures=place_pictures(prompt, clips, self.tokenizer.controls),
            rules=rules,
            thinking=self._thinking(options, rules, grammar is not None) if thinking else None,
            grammar=grammar,
        )

    def _plain_task(self, prompt: "array[int]", options: Options, sampling: Sampling) -> Task:
        # Many clients always send a window, meant for their own penalties and not the preset's.
        chose_presence = options.presence_penalty is not None and sampling.presence_penalty
        uses_window = (
            chose_presence or sampling.frequency_penalty or sampling.repetition_penalty != 1
        )
        return Task(
            prompt=prompt,
            sampling=sampling,
            max_new=options.max_new,
            top_logprobs=options.top_logprobs,
            prompt_logprobs=options.prompt_logprobs,
            penalty_window=options.repeat_last_n if uses_window else None,
            token_lists=self._token_lists(options),
            rules=self._plain_rules(options),
        )

    def _token_lists(self, options: Options) -> TokenLists | None:
        if options.allowed_token_ids is None and not options.bad_words:
            return None
        # A word has other tokens after a space than at the start of a line.
        words = {space + word.lstrip(" ") for word in options.bad_words for space in ("", " ")}
        banned = tuple(tuple(self.tokenizer.encode_text(word)) for word in words if word)
        allowed = options.allowed_token_ids
        return TokenLists(None if allowed is None else token_bits(allowed), banned)

    def check_size(self, texts: Iterable[str]) -> None:
        size = sum(len(t if t.isascii() else t.encode(errors="replace")) for t in texts)
        if size > (most := int(MAX_PROMPT_BYTES * self.policy.rope_yarn_factor)):
            problem = f"is too long: {size} bytes > {most} maximum"
            raise invalid("prompt", problem, "context_length_exceeded")

    def _opens_reasoning(self, markup: str) -> bool:
        """Whether the prompt's last control token opens a block of reasoning."""
        controls = self.tokenizer.controls
        _, opened, rest = markup.rpartition(THINK)
        return bool(opened) and END_THINK in controls and not any(tag in rest for tag in controls)

    def _callable_tools(self, tools: list[Tool], options: Options) -> list[Tool]:
        if options.allowed_tools is not None:
            if unknown := set(options.allowed_tools) - {tool.name for tool in tools}:
                raise invalid("tool_choice", f"names {quoted(min(unknown))}, which is not in tools")
            tools = [tool for tool in tools if tool.name in options.allowed_tools]
        if options.tool_choice == "required" and not tools:
            raise invalid("tool_choice", "requires a call, but there are no tools")
        if options.tool_choice == "required" and not self.can_call_tools:
            raise invalid("tool_choice", "requires a call, but this model has no tool-call tokens")
        return tools if self.can_call_tools and options.tool_choice != "none" else []

    def _grammar(
        self, tools: list[Tool], options: Options, thinking: bool, prefill: str = ""
    ) -> "Grammar | None":
        limits_calls = options.tool_choice == "required" or options.allowed_tools is not None
        if not (options.output_format or (tools and limits_calls) or any(t.strict for t in tools)):
            return None
        if options.ignore_eos or options.min_tokens:
            problem = "cannot be combined with structured output or constrained tool calls"
            raise invalid(
                "ignore_eos" if options.ignore_eos else "min_tokens",
                problem,
                "unsupported_output_combination",
            )
        from capyflash.frontend.grammar import build_grammar

        json_calls = bool(tools and self._template and self._template.writes_json_calls)
        with self._grammar_deadline():
            return build_grammar(
                tools, options, self.tokenizer.controls, thinking, json_calls, prefill
            )

    def _sampling(self, options: Options, thinking: bool, bans_calls: bool = False) -> Sampling:
        # Calls are forbidden by banning their tag. Dropping the tools would lose the cached prefix.
        ban = {self.tokenizer.controls[OPEN_TAG]: _BANNED} if bans_calls else {}
        experts = bool(self.files.model_config.get("num_experts"))
        return choose_sampling(
            options.over(self._model_defaults),
            options.logit_bias | ban,
            greedy=self.policy.greedy,
            thinking=thinking,
            experts=experts,
        )

    def _plain_rules(self, options: Options) -> ReplyRules:
        ends = frozenset() if options.ignore_eos else self.end_tokens
        milliseconds = options.t_max_predict_ms
        return ReplyRules(
            stop_tokens=ends | frozenset(options.stop_token_ids),
            stop=tuple(map(well_formed, options.stop)),
            reasoning_stop=tuple(map(well_formed, options.reasoning_stop)),
            min_tokens=options.min_tokens,
            max_seconds=None if milliseconds is None else min(milliseconds, 2**40) / 1000,
            keep_stop_string=options.include_stop_str_in_output,
            keep_stop_token=options.raw_output,
            keep_special_tokens=options.raw_output or not options.skip_special_tokens,
        )

    def _with_budget_that_fits(self, options: Options) -> Options:
        """Lowers the operator's thinking budget if the wrap-up would not fit the client's limit."""
        budget, limit = options.thinking_budget, options.max_new
        if not (budget and limit and budget < limit and self.files.tokenizer):
            return options
        room = limit - len(self.tokenizer.encode_markup(_WRAP_UP + _CLOSE_THINKING)) - 1
        return replace(options, thinking_budget=min(budget, room) if room > 0 else None)

    def _thinking(self, options: Options, rules: ReplyRules, constrained: bool) -> Thinking:
        controls, encode = self.tokenizer.controls, self.tokenizer.encode_markup
        # A caller's own stop token means stop, also in the reasoning.
        guarded = not options.stop_token_ids
        retries = guarded and (self.policy.reasoning_close_retry or constrained)
        return Thinking(
            close=controls[END_THINK],
            budget=options.thinking_budget,
            wrap_up=tuple(encode(_WRAP_UP + _CLOSE_THINKING)),
            guard_first_token=guarded and self.policy.reasoning_eos_guard,
            close_on_stop=tuple(encode(_CLOSE_THINKING)) if retries else (),
            call_close=controls[CLOSE_TAG] if rules.repair_calls else None,
        )


def _prefill(chat: Chat) -> str:
    """The start of the answer, where the chat ends in a turn that is to go on."""
    if not chat.continues:
        return ""
    message = _split_thinking(chat.messages[-1])
    text = well_formed("".join(part for part in message.parts if isinstance(part, str)))
    return text.lstrip() if message.reasoning else text  # Templates trim it after reasoning.


def _split_thinking(message: Message) -> Message:
    """A turn that is to go on may spell its reasoning out, in tags at the start of its text."""
    texts = [part for part in message.parts if isinstance(part, str)]
    text = "".join(texts).lstrip()
    if message.reasoning or len(texts) < len(message.parts) or not text.startswith(THINK):
        return message
    reasoning, closed, answer = text.removeprefix(THINK).partition(END_THINK)
    if closed and not reasoning.strip():
        return Message(message.role, [answer.lstrip("\n")])
    # A newline, which templates trim, shows that the answer or the reasoning has begun.
    parts: list[Part] = [answer.lstrip("\n") or "\n"] if closed else []
    return Message(message.role, parts, reasoning or "\n")
