quire_test(text_test quire_text)
