from wsod_ray.cli import main

main()
