quire_test(common_test quire_common)
