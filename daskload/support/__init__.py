"""What any program needs: errors, argument checks, arrays, threads and the machine."""
