"""Reinforcement learning: TorchRL's PPO, with a collector, advantages and a replay buffer."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl import collectors, data, envs, modules, objectives

PACKAGES = ["torchrl", "gymnasium"]


def run():
    environment = envs.TransformedEnv(
        envs.GymEnv("Pendulum-v1"), envs.Compose(envs.DoubleToFloat(), envs.StepCounter(40))
    )
    environment.set_seed(0)
    network = torch.nn.Sequential(modules.MLP(3, 2, num_cells=[16]), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=environment.action_spec,
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
        return_log_prob=True,
    )
    critic = modules.ValueOperator(modules.MLP(3, 1, num_cells=[16]), ["observation"])
    collector = collectors.Collector(environment, actor, frames_per_batch=48, total_frames=192)
    buffer = data.ReplayBuffer(
        storage=data.LazyTensorStorage(48), sampler=data.SamplerWithoutReplacement(), batch_size=16
    )
    advantage = objectives.value.GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
    objective = objectives.ClipPPOLoss(actor, critic)
    optimizer, log = torch.optim.Adam(objective.parameters(), lr=3e-4), []
    for frames in collector:
        for _ in range(3):
            with torch.no_grad():
                buffer.extend(advantage(frames))
            for batch in buffer:
                terms = objective(batch)
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                torch.nn.utils.clip_grad_norm_(objective.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                log.append({name: value.mean().item() for name, value in terms.items()})
    with envs.set_exploration_type(envs.ExplorationType.DETERMINISTIC), torch.no_grad():
        reward = environment.rollout(20, actor)["next", "reward"].sum().item()
    collector.shutdown()
    return log, reward, list(objective.parameters())
