quire_test(cache_test quire_cache)
