"""Reinforcement learning: Tianshou's DQN trainer, with n-step returns and prioritised replay."""

import gymnasium
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, PrioritizedVectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

PACKAGES = ["tianshou"]


def run():
    training, testing = (DummyVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2) for _ in "ab")
    training.seed(0)
    testing.seed(2)
    actions = training.action_space[0]
    actions.seed(0)
    head = {"hidden_sizes": [8]}
    network = Net(state_shape=4, action_shape=2, hidden_sizes=[16], dueling_param=(head, head))
    algorithm = DQN(
        policy=DiscreteQLearningPolicy(model=network, action_space=actions, eps_training=0.1),
        optim=AdamOptimizerFactory(lr=1e-3),
        gamma=0.9,
        n_step_return_horizon=3,
        target_update_freq=8,
    )
    buffer = PrioritizedVectorReplayBuffer(1000, 2, alpha=0.6, beta=0.4)
    result = algorithm.run_training(
        OffPolicyTrainerParams(
            training_collector=Collector(algorithm, training, buffer, exploration_noise=True),
            test_collector=Collector(algorithm, testing),
            max_epochs=2,
            epoch_num_steps=150,
            collection_step_num_env_steps=10,
            test_step_num_episodes=2,
            batch_size=16,
            update_step_num_gradient_steps_per_sample=0.1,
        )
    )
    return result.best_reward, result.best_reward_std, network.state_dict()
