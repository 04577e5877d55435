quire_add_subdirectories()
