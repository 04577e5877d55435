quire_test(api_test quire_http)
