"""What is known of C++ types and declarations, as plain records that both the toolchain and the runtime read."""
