router_class: klrepro.cpu.router.TurnRouter
