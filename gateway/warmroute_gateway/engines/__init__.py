"""All that is known of each inference engine, one to a file. No other package names one."""
