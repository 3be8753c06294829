"""What programs and pickles from earlier releases need."""
