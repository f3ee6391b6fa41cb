"""Atari, straight on the emulator, with the preprocessing of Mnih et al. (2015)."""

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms

from qfleet_actors.envs.base import Outcome
from qfleet_actors.envs.screen import SIDE, Screen
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.settings.config import Config

STACK = 4
MAX_FRAMES = 108_000
STICKINESS = {"classic": 0.0, "sticky": 0.25}
_ARGUMENTS = ("mode", "difficulty", "full_action_space", "obs_type")


class Ram:
    """The console's 128 bytes of memory, in the screen's place."""

    def __init__(self, ale: ALEInterface) -> None:
        self.frame = ale.getRAM

    def grab(self, slot: int) -> None:
        pass


class Atari:
    def __init__(self, game: str, config: Config, seed: int) -> None:
        self._config = config
        self.legal: np.ndarray | None = None
        self.time_limit = -(-MAX_FRAMES // config.frame_skip)
        # Seeded as ale-py seeds it, so that one seed plays the same game in both.
        noop_seed, ale_seed = np.random.SeedSequence(seed).generate_state(2)
        self._rng = np.random.default_rng(int(noop_seed))
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ALEInterface()
        self.ale.setInt("random_seed", int(ale_seed.astype(np.int32)))
        self.ale.setFloat("repeat_action_probability", STICKINESS[config.protocol])
        self.ale.setInt("max_num_frames_per_episode", MAX_FRAMES)
        self.ale.loadROM(_rom_of(game))
        self.actions = self._choose_variant(game, config.env_args)
        self._lives = 0
        self._screen: Screen | Ram
        self.spec: Spec
        if (kind := config.env_args.get("obs_type", "grayscale")) == "grayscale":
            self._screen, stack = Screen(self.ale), config.frame_stack or STACK
            shape = (stack, SIDE, SIDE)[stack == 1 :]
            self.spec = Spec(
                "atari", shape, "uint8", len(self.actions), stack=stack, pixel_range=255
            )
        elif kind == "ram":
            self._screen, stack = Ram(self.ale), config.frame_stack or 1
            shape = (stack, self.ale.getRAMSize())[stack == 1 :]
            self.spec = Spec("vector", shape, "uint8", len(self.actions), stack=stack)
        else:
            raise QfleetError(f"obs_type is grayscale or ram, not {kind!r}.")

    def _choose_variant(self, game: str, arguments: dict) -> list[Action]:
        for key in arguments.keys() - set(_ARGUMENTS):
            raise QfleetError(f"Atari's env_args are {', '.join(_ARGUMENTS)}; {key!r} is not one.")
        for key, choices, choose in (
            ("mode", self.ale.getAvailableModes(), self.ale.setMode),
            ("difficulty", self.ale.getAvailableDifficulties(), self.ale.setDifficulty),
        ):
            if key in arguments:
                if arguments[key] not in choices:
                    raise QfleetError(f"{game} has no {key} {arguments[key]!r}, only {choices}.")
                choose(arguments[key])
        full = arguments.get("full_action_space")
        return self.ale.getLegalActionSet() if full else self.ale.getMinimalActionSet()

    def reset(self) -> np.ndarray:
        self.ale.reset_game()
        if self._config.noop_max:
            for _ in range(self._rng.integers(1, self._config.noop_max + 1)):
                self.ale.act(Action.NOOP)
                if self.ale.game_over():
                    self.ale.reset_game()
        self._lives = self.ale.lives()
        self._screen.grab(0)
        self._screen.grab(1)
        return self._screen.frame()

    def step(self, action: int) -> Outcome:
        ale, config, press = self.ale, self._config, self.actions[action]
        score = 0
        for frames_left in range(config.frame_skip - 1, -1, -1):
            score += ale.act(press)
            over = ale.game_over()
            if over or frames_left < 2:
                self._screen.grab(frames_left % 2)
            if over:
                break
        if config.frame_skip == 1:
            self._screen.grab(1)
        terminal = over and ale.game_over(with_truncation=False)
        reward: float = max(-1, min(1, score)) if config.clip_rewards else score
        if config.life_loss_terminal:
            lives_before, self._lives = self._lives, ale.lives()
            if self._lives < lives_before:
                terminal, reward = True, reward - config.life_loss_penalty
        return Outcome(self._screen.frame(), score, reward, terminal, over)

    def render(self) -> np.ndarray:
        return self.ale.getScreenRGB()

    def close(self) -> None:
        pass


def _rom_of(game: str) -> str:
    """ALE ships some ROMs that it has no one-player rules for. Loading one ends the process."""
    path = str(roms.get_rom_path(game))
    if not ALEInterface.isSupportedROM(path):
        raise QfleetError(f"{game} needs two players, and qfleet trains one.")
    return path
