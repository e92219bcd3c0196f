"""Tests in a booted Debian guest, for what needs a real systemd, cgroup v2, a logout or a reboot."""
