router_class: klrepro.decoder.router.TurnRouter
