"""Every setting of a run. The command line's help and the reference page come from here."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from qfleet_core.errors import QfleetError, did_you_mean
from qfleet_core.settings import foreign_names, quantities


def _listed(value: object) -> object:
    if isinstance(value, str):
        return value.strip("[]()").replace(",", " ").split()
    return [value] if isinstance(value, int) else value


_typed = BeforeValidator(quantities.number)
Whole = Annotated[int, Field(ge=0, le=10**12), _typed]
Count = Annotated[Whole, Field(ge=1)]
Real = Annotated[float, Field(allow_inf_nan=False), _typed]
Positive = Annotated[Real, Field(gt=0)]
Share = Annotated[Real, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(quantities.seconds)]
Widths = Annotated[
    tuple[Annotated[Count, Field(le=16_384)], ...], Field(max_length=16), BeforeValidator(_listed)
]
Trackers = Annotated[tuple[Literal["wandb", "mlflow"], ...], BeforeValidator(_listed)]
Code = str | Callable[..., Any]

MAX_ACTORS = 4096
CODE = ("env", "network", "head", "target_rule", "loss")  # the settings that may name a user's code
ARGUMENTS = ("env_args", "network_args", "loss_args")
ATARI_ONLY = (
    *("protocol", "frame_skip", "noop_max", "clip_rewards"),
    *("life_loss_terminal", "life_loss_penalty"),
)


class Config(BaseModel):
    """Settings that you leave out come from the preset, or from the recipe for the environment.

    A step is one agent action, a frame one emulator frame, and an update one gradient step.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    # Environment
    env: Code
    """An Atari game, a Gymnasium id, `module:factory`, `file.py:factory` or a callable."""
    env_args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the environment. Atari takes `mode`, `difficulty` and
    `full_action_space`, and `obs_type=ram`."""
    action_mask: bool = True
    """Obey the environment's action mask, if it gives one."""
    frame_stack: Annotated[Count, Field(le=64)] | None = None
    """Observations that the network sees at once. By default 4 of Atari's screens, and else 1."""
    preset: str | None = None
    """A named set of values: fast, long, vector, grid, image, dqn2013, nature, apex, rainbow, btr,
    cartpole or gridworld."""
    from_run: str | None = None
    """Start from this run's final weights, with its settings made gentle. It stays untouched."""
    protocol: Literal["classic", "sticky"] = "classic"
    """Atari: `sticky` repeats the last action on a quarter of the frames."""
    frame_skip: Annotated[Count, Field(le=60)] = 4
    """Atari: frames in a step."""
    noop_max: Annotated[Whole, Field(le=1000)] = 30
    """Atari: most no-op frames at the start of an episode."""
    clip_rewards: bool = True
    """Atari: learn from the sign of each reward. Scores are never clipped."""
    life_loss_terminal: bool = False
    """Atari: learn as if a lost life ended the episode. Scores still cover the whole game."""
    life_loss_penalty: Annotated[Real, Field(ge=0)] = 0.0
    """Atari: this much is taken off the reward for a lost life. Scores never include it."""

    # Budget
    steps: Count | None = None
    """End after this many steps in all."""
    episodes: Count | None = None
    """End after this many training episodes in all."""
    time: Seconds | None = None
    """End training this many seconds after the command started. The final evaluation follows."""
    until_score: Real | None = None
    """End when one set of weights reaches this mean score in two evaluations in a row."""

    # Placement
    out: str | None = None
    """The run folder. By default a new one under `runs/`."""
    seed: Annotated[Whole, Field(lt=2**32)] | None = None
    """Seeds everything. By default one is drawn and stored."""
    actors: Annotated[Count, Field(le=MAX_ACTORS)] | Literal["auto"] = "auto"
    """Actor processes. `auto` adds them while the learner waits and drops them while they do."""
    envs_per_actor: Annotated[Count, Field(le=1024)] = 8
    """Environments that each actor steps as one batch."""
    env_processes: bool = False
    """Give each environment a process of its own. A trial before training turns this on for
    simulators that wait, or that cannot share a process."""
    one_env: bool = False
    """Never have two environments at once, and so evaluate only at the end. The trial turns this
    on if a second one fails."""
    shards: Annotated[Count, Field(le=256)] = 1
    """Replay shard processes."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the learner runs."""
    address: str | None = None
    """A Ray cluster to join, such as `auto`. By default qfleet starts a private Ray."""
    in_process: bool = False
    """Let the roles take turns in this process, with no Ray. Repeatable from a seed."""
    dashboard: bool = True
    """Serve the Ray dashboard from the private Ray."""
    hang_timeout: Seconds = 600.0
    """Restart a role that makes no progress for this many seconds. Each `step` or `reset` of one
    environment counts as progress."""
    learner_threads: Annotated[Count, Field(le=256)] | None = None
    """Threads for a CPU learner's maths or a GPU learner's decoding. By default, by the cores."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The learner's arithmetic. `auto` takes bf16 for images, where the hardware has it, but
    not for a sparse torso on a CPU."""
    actor_precision: Literal["auto", "fp32"] = "auto"
    """The actors' arithmetic. `auto` runs a large network in 8-bit integers for as long as its
    actions lose little value, unless the torso is mlp or a sparse one."""

    # Network
    network: Code = "mlp"
    """The torso: mlp, sparse_pool, sparse, sparse_wide, sparse_grid, small, dqn2013, nature,
    impala, or your own as `module:name`, `file.py:name` or a callable."""
    impala_width: Annotated[Count, Field(le=16)] = 1
    """Multiplies the channels of the impala torso, which are 16, 32 and 32."""
    spectral_norm: bool = False
    """Divide each residual convolution of the impala torso by its largest singular value."""
    network_args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for your own torso."""
    hidden: Widths = (128, 128)
    """Widths of the dense layers between the torso and the head."""
    activation: Literal["relu", "tanh"] = "relu"
    """What follows each dense layer."""
    layer_norm: bool = False
    """Normalise each dense layer's output."""
    normalize: bool | Literal["running"] = False
    """Centre and scale observations by what the warm-up saw. `running` widens the scales as the
    run sees more, and tames outliers."""
    scale_rewards: bool = False
    """Learn values in a unit that follows the size of the rewards. Scores and Q-values stay in the
    environment's units."""
    init_std: tuple[Positive, Positive] | None = None
    """Start the dense layers and the head from normal weights of these spreads and zero biases."""
    dueling: bool = False
    """Split the head into a state value and advantages."""
    dueling_streams: bool = False
    """Give the state value and the advantages a last hidden layer each."""
    noise: Annotated[Real, Field(ge=0)] = 0.0
    """Above 0, dense layers and the head are noisy, starting from this sigma."""
    distribution: Literal["off", "c51", "quantile", "iqn", "hl_gauss"] = "off"
    """Learn a distribution of returns in place of their mean. `hl_gauss` learns the mean, but as
    a class among bins."""
    head: Code | None = None
    """Your own head: a subclass of `qfleet.Head`, as `module:name`, `file.py:name` or the class."""
    atoms: Annotated[Count, Field(ge=2, le=1024)] = 51
    """Atoms, quantiles or bins of that distribution."""
    v_min: Real = -10.0
    """The lowest return that C51 or HL-Gauss can hold."""
    v_max: Real = 10.0
    """The highest such return."""
    iqn_samples: Annotated[Count, Field(le=256)] = 8
    """Quantile levels that IQN draws for each state in training. Evaluation uses 32 fixed ones."""

    # Learning
    gamma: Share = 0.99
    """The discount for each step."""
    gamma_start: Share | None = None
    """Bootstrap with this discount at first. A short horizon learns sooner."""
    gamma_steps: Count = 30_000
    """Steps, over the whole fleet, in which that horizon grows to `gamma`'s."""
    n_step: Annotated[Count, Field(le=100)] = 1
    """Rewards summed before bootstrapping."""
    cut_returns: bool = False
    """End an n-step return before an exploring action, so that it values the greedy policy."""
    double: bool = False
    """The online network chooses the next action and the target network values it."""
    advantage_learning: Annotated[Share, Field(lt=1)] = 0.0
    """Lower each target by this share of its action gap, max Q - Q(a), clipped at 1. That widens
    the gaps and leaves the best Q-values as they are."""
    munchausen: Annotated[Share, Field(lt=1)] = 0.0
    """Above 0, targets are soft, and each reward gains this share of temperature * log pi(a),
    clipped at -1. The policy pi is the softmax of Q / temperature."""
    munchausen_temperature: Annotated[Real, Field(ge=1e-6)] = 0.03
    """That temperature. With `scale_rewards`, it and the clip are in the rewards' unit."""
    target_rule: Code | None = None
    """Your own rule for the next state's value: a subclass of `qfleet.TargetRule`, named as `head`
    is."""
    anchor: Annotated[Real, Field(ge=0)] = 0.0
    """With `from_run`, the weight of a loss that holds the policy near the one it started from."""
    anchor_updates: Count = 20_000
    """Updates over which that weight falls to 0."""
    shift_share: Share = 0.0
    """The share of each minibatch whose images are moved at random."""
    shift_pixels: Annotated[Count, Field(le=16)] = 1
    """How many of the torso's pixels they move at most. Short moves are the likelier ones."""
    ramp_updates: Count | None = None
    """Bring `advantage_learning` and `shift_share` in quadratically over this many updates.
    Both slow the first gains and raise the later ones."""
    loss: Code = "huber"
    """huber, mse, or your own as `module:name`, `file.py:name` or a callable."""
    loss_args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for your own loss."""
    optimizer: Literal["adam", "muon", "rmsprop", "centered_rmsprop", "sgd"] = "adam"
    """`muon` takes Muon for convolutions and Adam for the rest. Both kinds of RMSProp add their
    epsilon inside the root, as DeepMind's did."""
    lr: Positive = 1e-3
    """The learning rate."""
    lr_decay_updates: Count | None = None
    """Divide Adam's or Muon's learning rate by sqrt(1 + updates / this), so that it needs no known
    end."""
    optimizer_eps: Positive = 1e-8
    """Adam's or RMSProp's epsilon, for a loss that is a mean over the batch."""
    rmsprop_decay: Share = 0.95
    """How slowly RMSProp's averages move."""
    max_grad_norm: Positive | None = None
    """Scale longer gradients down to this norm."""
    batch_size: Annotated[Count, Field(le=16_384)] = 64
    """Transitions in a minibatch."""
    target: Literal["hard", "polyak", "off"] = "hard"
    """How the target network follows the online one."""
    target_every: Count = 100
    """C: updates between hard copies."""
    tau: Annotated[Share, Field(gt=0)] = 0.005
    """The Polyak step at each update."""
    average_updates: Count | None = None
    """Evaluations and the saved policy take the weights' average over about this many updates.
    Actors keep the newest weights."""
    broadcast_every: Count = 8
    """Updates between broadcasts of the weights. On Ray they thin out if they cost too much."""

    # Replay
    replay: Literal["uniform", "prioritized", "off"] = "uniform"
    """How transitions are drawn. `off` trains on the newest one only."""
    capacity: Annotated[Count, Field(le=10**9)] = 100_000
    """Transitions kept, over all shards."""
    warmup: Whole = 1000
    """Transitions stored before learning starts."""
    samples_per_insert: Annotated[Positive, Field(le=10**6)] | Literal["off"] = 8.0
    """Transitions sampled for each one stored. `off` lets actors and learner run free."""
    alpha: Share = 0.6
    """The priority exponent: transitions are sampled in proportion to priority ** alpha."""
    beta: Share = 0.4
    """The exponent of the importance weights. At 1 they undo the bias of prioritised sampling."""
    beta_steps: Count | None = None
    """Raise beta to 1 over this many steps."""
    first_priority: Literal["td", "max"] = "td"
    """New transitions start at the actor's own TD error, or at the recent maximum."""
    segment_steps: Annotated[Count, Field(le=4096)] | None = None
    """Steps of each environment in one message to the replay. By default, by the fleet's size."""
    save_replay: bool = True
    """Keep the replay on disk, for restarts and for `resume`."""

    # Exploration
    exploration: Literal["linear", "exponential", "ladder", "off"] = "linear"
    """One epsilon that falls either way, Ape-X's fixed epsilon for each environment, or none."""
    epsilon_start: Share = 1.0
    """Where a falling epsilon starts."""
    epsilon_final: Share = 0.05
    """Where it stays."""
    epsilon_steps: Count = 10_000
    """Steps, over the whole fleet, that it takes to get there. For `exponential`, the time
    constant."""
    epsilon_until: Count | None = None
    """Take no random actions after this many steps. Noisy layers go on exploring."""

    # Evaluation and checkpoints
    eval_share: Annotated[Real, Field(ge=0)] = 0.25
    """Evaluation steps to spend for each training step. 0 turns evaluation off."""
    eval_every: Count | None = None
    """Evaluate at each multiple of this many steps, in place of `eval_share`, so that runs' curves
    share their points."""
    eval_episodes: Annotated[Count, Field(le=100_000)] = 10
    """Episodes in an evaluation."""
    eval_epsilon: Share = 0.0
    """The share of random actions in an evaluation."""
    eval_max_steps: Count = 10_000
    """Cut an evaluation episode off after this many steps."""
    checkpoint_every: Seconds = 15.0
    """Seconds between checkpoints."""
    keep_checkpoints: Annotated[Count, Field(ge=2, le=10_000)] = 3
    """Periodic checkpoints kept, beside the best one."""
    trackers: Trackers = ()
    """Also send the config and the metrics to `wandb`, `mlflow` or both."""

    def __init__(self, /, **settings: Any) -> None:
        for key in settings.keys() - Config.model_fields.keys():
            hint = foreign_names.hint(key) or did_you_mean(key, Config.model_fields)
            raise QfleetError(f"Unknown setting {key!r}.{hint}")
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise QfleetError(_explain(error, settings)) from None

    def replace(self, **settings: Any) -> Config:
        return Config(**self.given() | settings)

    def given(self) -> dict[str, Any]:
        """The settings that were passed in, without the defaults."""
        return {key: value for key, value in self if key in self.model_fields_set}


def overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Settings on top of others. Keyword arguments are replaced one by one."""
    both = [k for k in ARGUMENTS if all(isinstance(s.get(k), dict) for s in (below, above))]
    return below | above | {key: below[key] | above[key] for key in both}


def _explain(error: ValidationError, settings: dict[str, Any]) -> str:
    key = str(error.errors()[0]["loc"][0])
    if key not in settings:
        return f"The setting {key!r} is missing."
    reasons = [
        problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        for problem in error.errors()
        if problem["loc"][0] == key
    ]
    return f"{key} cannot be {settings[key]!r:.60}: {', or '.join(dict.fromkeys(reasons))}."
