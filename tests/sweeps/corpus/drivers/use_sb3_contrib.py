"""Reinforcement learning: SB3-Contrib's TRPO, maskable PPO and QR-DQN."""

from sb3_contrib import QRDQN, TRPO, MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete

PACKAGES = ["sb3-contrib"]


def run():
    small = {"policy_kwargs": {"net_arch": [16]}, "seed": 0, "device": "cpu"}
    masked = InvalidActionEnvDiscrete(dim=20, n_invalid_actions=10)
    agents = [
        TRPO("MlpPolicy", "Pendulum-v1", n_steps=32, batch_size=32, n_critic_updates=3, **small),
        MaskablePPO("MlpPolicy", masked, n_steps=64, batch_size=32, n_epochs=3, **small),
        QRDQN("MlpPolicy", "CartPole-v1", learning_starts=50, buffer_size=1000, **small),
    ]
    return [agent.learn(400).policy.state_dict() for agent in agents]
