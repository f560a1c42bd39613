- name: klrepro
  _target_: klrepro.train.agent_loop.StoppingAgentLoop
