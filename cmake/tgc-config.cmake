# What find_package(tgc) loads: the imported program tgc::tgc, and tgc_add_model.
include("${CMAKE_CURRENT_LIST_DIR}/tgc-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/tgc-add-model.cmake")
