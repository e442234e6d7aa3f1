size: {easy: 4, target: "${env.kwargs.size}"}
dragon_speed: {easy: 0, target: "${env.kwargs.dragon_speed}"}
dragon_cunning: {easy: 0, target: "${env.kwargs.dragon_cunning}"}
