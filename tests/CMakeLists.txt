# Each folder of tests builds its own C programs into bin/, where its lit tests find them.
file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list IN LISTS lists)
  get_filename_component(folder "${list}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()

find_path(TGC_LLVM_TOOLS FileCheck HINTS /usr/lib/llvm-22/bin "${LLVM_TOOLS_BINARY_DIR}" PATH_SUFFIXES bin
          DOC "The folder that holds FileCheck, not and split-file")
