quire_test(cli_test quire_cli quire_bench quire_client)
