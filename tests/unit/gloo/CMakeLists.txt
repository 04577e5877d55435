quire_test(gloo_test quire_gloo)
