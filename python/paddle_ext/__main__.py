from paddle_ext._cli import main

main()
