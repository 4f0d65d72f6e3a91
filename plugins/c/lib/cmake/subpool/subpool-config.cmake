# Defines subpool::subpool, the shared library, and subpool::static.
if(NOT TARGET subpool::subpool)
    get_filename_component(_subpool_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
    add_library(subpool::subpool SHARED IMPORTED)
    set_target_properties(subpool::subpool PROPERTIES
        IMPORTED_LOCATION "${_subpool_prefix}/lib/libsubpool.so.0"
        INTERFACE_INCLUDE_DIRECTORIES "${_subpool_prefix}/include")
    add_library(subpool::static STATIC IMPORTED)
    set_target_properties(subpool::static PROPERTIES
        IMPORTED_LOCATION "${_subpool_prefix}/lib/libsubpool.a"
        INTERFACE_INCLUDE_DIRECTORIES "${_subpool_prefix}/include"
        INTERFACE_LINK_OPTIONS "LINKER:--exclude-libs,libsubpool.a"
        INTERFACE_LINK_LIBRARIES "pthread;dl;m")
    unset(_subpool_prefix)
endif()
