quire_test(hub_test quire_hub)
