"""Reinforcement learning: Stable-Baselines3's PPO, SAC and DQN, with logging and evaluation."""

from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

PACKAGES = ["stable-baselines3"]


def run():
    replay = {"buffer_size": 1000, "learning_starts": 40, "batch_size": 16}
    results = []
    for kind, task, steps, options in [
        (PPO, "CartPole-v1", 192, {"n_steps": 32, "batch_size": 32, "n_epochs": 5}),
        (SAC, "Pendulum-v1", 100, replay),
        (DQN, "CartPole-v1", 280, replay | {"target_update_interval": 50}),
    ]:
        environment = VecNormalize(make_vec_env(task, n_envs=2, seed=0))
        agent = kind("MlpPolicy", environment, policy_kwargs={"net_arch": [16]}, seed=0, **options)
        agent.set_logger(configure("log", ["stdout", "csv"]))
        agent.learn(steps)
        agent.save("agent")
        rewards = evaluate_policy(kind.load("agent"), environment, n_eval_episodes=2)
        results.append((rewards, agent.policy.state_dict()))
    return results
