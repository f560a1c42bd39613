- name: klrepro
  _target_: klrepro.train.runtime.agent_loop.StoppingAgentLoop
