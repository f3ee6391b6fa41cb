"""What Stable-Baselines3, RL Zoo, RLlib and CleanRL call our settings."""

_THEIRS = {
    "env": ("env_id", "env_name"),
    "env_args": ("env_kwargs", "env_config"),
    "steps": ("n_timesteps", "total_timesteps"),
    "warmup": ("learning_starts", "num_steps_sampled_before_learning_starts"),
    "envs_per_actor": ("n_envs", "num_envs", "num_envs_per_env_runner"),
    "actors": ("num_env_runners", "num_workers"),
    "lr": ("learning_rate",),
    "capacity": ("buffer_size",),
    "batch_size": ("train_batch_size", "train_batch_size_per_learner"),
    "n_step": ("n_steps",),
    "samples_per_insert": ("train_freq", "train_frequency", "gradient_steps", "training_intensity"),
    "target_every": (
        *("target_update_interval", "target_network_update_freq", "target_network_frequency"),
    ),
    "epsilon_start": ("exploration_initial_eps", "start_e"),
    "epsilon_final": ("exploration_final_eps", "end_e"),
    "epsilon_steps": ("exploration_fraction",),
    "hidden": ("net_arch", "policy_kwargs", "fcnet_hiddens"),
    "network": ("policy", "features_extractor_class"),
    "double": ("double_q",),
    "atoms": ("num_atoms", "n_atoms"),
    "max_grad_norm": ("grad_clip",),
    "eval_episodes": ("n_eval_episodes",),
}
_OTHER_UNITS = {
    "samples_per_insert": ", which is batch_size * gradient steps / environment steps",
    "target_every": ", which counts updates",
    "epsilon_steps": ", which counts steps",
}


def hint(key: str) -> str:
    """A sentence to append to a message, or nothing."""
    for ours, theirs in _THEIRS.items():
        if key in theirs:
            return f" qfleet's name is {ours!r}{_OTHER_UNITS.get(ours, '')}."
    return ""
